"""Runs the same steps on a program as written and on its accelerated copy, and compares all that each has seen."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.checkpoint import checkpoint

from tests.networks import actions
from tests.networks.families import draw, judge, latents, layers

CALLS = 4  # The last of this many is a replay.
# A discriminator's deviation over two images is |a - b|, whose second derivative is a spike that few trials meet.
ROUNDING_TRIALS = 300


def generate(program, batch, is_random, psi, mode):
    with getattr(torch, mode)():
        images = draw(program.generator, latents(program.generator, batch), is_random, psi)
        program.see("images", images)
        program.see("scores", judge(program.discriminator, images))


def generator_loss(program, z, _):
    return judge(program.discriminator, draw(program.generator, z, random=True)).square().mean()


def projection_loss(program, z, reals):
    program.generator.requires_grad_(False)
    return (draw(program.generator, z.requires_grad_()) - reals).square().mean()


def path_length_loss(program, z, reals):
    images = draw(program.generator, z.requires_grad_(), random=True)
    (slope,) = torch.autograd.grad((images * reals).sum() / images.shape[2], z, create_graph=True)
    return slope.square().mean()


def discriminator_loss(program, z, reals):
    fakes = draw(program.generator, z, random=True)
    return judge(program.discriminator, fakes).square().mean() - judge(program.discriminator, reals).mean()


def r1_loss(program, _, reals):
    scores = judge(program.discriminator, reals.requires_grad_())
    (slope,) = torch.autograd.grad(scores.sum(), reals, create_graph=True)
    return slope.square().sum() + scores.mean()


def checkpointed_loss(program, z, reals):
    return checkpoint(generator_loss, program, z, reals, use_reentrant=False)


def blockwise_loss(program, z, reals):
    """A checkpoint round each layer."""
    for layer in layers(program.generator):
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        return generator_loss(program, z, reals)
    finally:
        for layer in layers(program.generator):
            del layer.forward


def reentrant_loss(program, z, reals):
    return checkpoint(generator_loss, program, z.requires_grad_(), reals, use_reentrant=True)


LOSSES = [generator_loss, projection_loss, path_length_loss, discriminator_loss, r1_loss]
CHECKPOINTED = [checkpointed_loss, reentrant_loss, blockwise_loss]


def backward(_, loss):
    loss.backward()


def backward_twice(_, loss):
    loss.backward(retain_graph=True)
    loss.backward()


def backward_with_a_graph(program, loss):
    loss.backward(create_graph=True)
    slopes = [p.grad for p in program.networks.parameters() if p.grad is not None and p.grad.requires_grad]
    for parameter in program.networks.parameters():
        program.see("first gradient", parameter.grad)
        parameter.grad = None
    sum((slope.square().sum() for slope in slopes[:2]), loss).backward()


def batched_gradients(program, loss):
    leaf = next(tensor for tensor in (*program.inputs, *program.networks.parameters()) if tensor.requires_grad)
    weights = torch.tensor([1.0, -2.0]).to(loss)
    program.see("batched gradients", torch.autograd.grad(loss, leaf, weights, is_grads_batched=True)[0])


BACKWARDS = [backward, backward_twice, backward_with_a_graph, batched_gradients]


def train(program, shape, batch, loss_of, between, pick, backward_pass):
    trains_discriminator = loss_of in (discriminator_loss, r1_loss)
    program.generator.requires_grad_(not trains_discriminator)
    program.discriminator.requires_grad_(trains_discriminator)
    program.networks.zero_grad(set_to_none=True)
    z = latents(program.generator, batch)
    program.inputs = [z, torch.randn(batch, *shape[1:]).to(z)]
    loss = loss_of(program, *program.inputs)
    program.see("loss", loss)
    if between is not None:
        between(program, pick)
    backward_pass(program, loss)
    for name, tensor in (*zip("zx", program.inputs), *program.networks.named_parameters()):
        program.see(f"gradient of {name}", tensor.grad)


def assert_seen_alike(got, want, rounding, trials=()):
    """A gradient is judged beside the others of its step: a small one may be the difference of two large terms.
    Each trial is what the author's code has seen with rounded weights, and no number can be more certain than that."""
    assert [(label, value is None) for label, value in got] == [(label, value is None) for label, value in want]
    pairs = [(label, ours, theirs) for (label, ours), (_, theirs) in zip(got, want) if theirs is not None]
    for label, ours, theirs in pairs:
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), label
    # One wait for the GPU, and not one for each.
    norms = [t.double().norm() for _, ours, theirs in pairs for t in (ours - theirs, theirs)]
    errors, sizes = torch.stack(norms).view(-1, 2).t().tolist()
    largest = max([size for (label, _, _), size in zip(pairs, sizes) if "gradient" in label], default=0)
    suspects = {}
    for index, ((label, ours, theirs), error, size) in enumerate(zip(pairs, errors, sizes)):
        assert label != "random numbers" or error == 0
        if "gradient" in label:
            is_close = error <= 25 * rounding * (size + 0.1 * largest)
        else:
            assert ours.stride() == theirs.stride() or label in ("scores", "loss"), label
            is_close = error <= rounding * (size + 1)
        if not is_close:
            suspects[index] = label
    for trial in trials if suspects else ():
        values = [value for _, value in trial if value is not None]
        for index in [index for index in suspects if index < len(values)]:
            if errors[index] <= 3 * (values[index] - pairs[index][2]).norm():
                del suspects[index]
        if not suspects:
            break
    assert not suspects


class Sides:
    def __init__(self, gans):
        torch.manual_seed(0)
        plain, fast, (_, reals) = gans()
        self.programs, self.shape, self.seed = [actions.Program(*plain), actions.Program(*fast)], reals.shape, 0
        for program, other in zip(self.programs, self.programs[::-1]):
            program.others_modules = set(other.networks.modules())

    def remove_hooks(self):
        for program in self.programs:
            actions.remove_hooks(program, 0)

    def error_from(self, program, act, arguments, switch):
        torch.manual_seed(self.seed)
        random.seed(self.seed)
        program.seen.clear()
        try:
            with switch(program):
                act(program, *arguments)
        except Exception as error:  # The author's code refuses some of this too.
            program.seen.clear()
            return error
        return None

    def seen_with_rounded_weights(self, seed, *step):
        program = self.programs[0]
        kept = [(t, t.detach().clone()) for t in (*program.networks.parameters(), *program.networks.buffers())]
        torch.manual_seed(seed)
        for weight in program.networks.parameters():
            weight.data.mul_(1 + 2**-11 * torch.randn_like(weight))
        self.error_from(program, *step)
        for tensor, old in kept:
            tensor.data.copy_(old)
        return list(program.seen)

    def on_both(self, act, *arguments, switch=actions.ordinarily):
        self.seed += 1
        errors = []
        for program in self.programs:
            errors.append(self.error_from(program, act, arguments, switch))
            program.see("random numbers", torch.rand(4, device=program.device) + random.random())
            for name, buffer in program.networks.named_buffers():
                program.see(name, buffer)
        if errors[0] is None and errors[1] is not None:
            raise errors[1]
        assert type(errors[1]) is type(errors[0]), errors
        assert self.programs[1].hooks_given_none <= self.programs[0].hooks_given_none
        want, got = (list(program.seen) for program in self.programs)
        if switch is actions.with_tf32 and self.programs[0].device.type == "cuda":
            trials = (self.seen_with_rounded_weights(seed, act, arguments, switch) for seed in range(ROUNDING_TRIALS))
            assert_seen_alike(got, want, 1e-2, trials)
        else:
            assert_seen_alike(got, want, 1e-3)

    def generate(self, batch=2, is_random=True, psi=1, mode="no_grad", switch=actions.ordinarily, calls=CALLS):
        for _ in range(calls):
            self.on_both(generate, batch, is_random, psi, mode, switch=switch)

    def train(self, loss_of, backward_pass=backward, batch=2, switch=actions.ordinarily, calls=CALLS):
        for _ in range(calls):
            self.on_both(train, self.shape, batch, loss_of, None, 0, backward_pass, switch=switch)

    def act_between_the_passes_of_a_late_step(self, loss_of, act, pick, backward_pass=backward):
        self.train(loss_of, calls=CALLS - 1)
        self.on_both(train, self.shape, 2, loss_of, act, pick, backward_pass)
        self.remove_hooks()

    def edit(self, act, pick, loss_of):
        self.generate(calls=CALLS - 1)
        self.on_both(act, pick)
        self.generate(calls=1)
        self.train(loss_of, calls=1)

    def hook(self, act, pick, loss_of):
        try:
            self.edit(act, pick, loss_of)
        finally:
            self.remove_hooks()

    def work_in_another_thread(self, loss_of):
        with ThreadPoolExecutor(1) as thread:

            def there(program, act, *arguments):
                thread.submit(act, program, *arguments).result()

            self.on_both(there, generate, 2, True, 1, "no_grad")
            self.on_both(there, train, self.shape, 2, loss_of, None, 0, backward)
