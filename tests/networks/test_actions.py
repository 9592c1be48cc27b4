"""Each thing that test_sequences.py may do, once, so that no fault depends on being drawn."""

import threading

import pytest
import torch

import fusedops
from tests.networks import actions, families, sides
from tests.networks.families import draw, judge, latents, layers

pytestmark = [pytest.mark.usefixtures("with_graphs"), pytest.mark.filterwarnings("ignore::UserWarning")]


def each(name, functions):
    return pytest.mark.parametrize(name, functions, ids=lambda function: function.__name__)


@pytest.fixture
def both(gans):
    made = sides.Sides(gans)
    yield made
    made.remove_hooks()


@pytest.fixture
def losses(request, family, kernel_device):
    """On the host stand-in, which is slow, the families share them out."""
    if kernel_device.type == "cuda" or request.config.getoption("--family"):
        return sides.LOSSES
    return {
        "stylegan2": [sides.generator_loss, sides.r1_loss],
        "stylegan3-t": [sides.projection_loss],
        "stylegan3-r": [sides.discriminator_loss],
        "rosinality": [sides.path_length_loss, sides.projection_loss],
    }[family]


@each("switch", actions.SWITCHES)
def test_under_a_switch(both, losses, switch):
    both.generate()
    both.generate(switch=switch)
    for loss_of in losses:
        both.train(loss_of, switch=switch)


@each("act", actions.BETWEEN_PASSES)
def test_between_the_passes(both, losses, forget, act):
    for pick, loss_of in enumerate(losses):
        forget()
        both.act_between_the_passes_of_a_late_step(loss_of, act, pick)


@each("act", actions.HOOKS + actions.SURGERY + actions.EDITS)
def test_between_calls(both, losses, act):
    for pick, loss_of in enumerate(losses):
        both.hook(act, pick + 1, loss_of)


@each("backward_pass", sides.BACKWARDS[1:])
def test_another_backward_pass(both, losses, forget, backward_pass):
    for loss_of in losses:
        forget()
        both.act_between_the_passes_of_a_late_step(loss_of, None, 0, backward_pass)


def test_an_edit_between_two_backward_passes(both, losses, forget):
    """The first pass gives up the copy of the weights for a while, and the second needs it."""

    def backward_pass(program, loss):
        loss.backward(retain_graph=True)
        actions.edit_through_data(program, 1)
        loss.backward()

    for loss_of in losses:
        forget()
        both.act_between_the_passes_of_a_late_step(loss_of, None, 0, backward_pass)


@each("loss_of", sides.CHECKPOINTED)
def test_checkpoints(both, loss_of):
    both.train(loss_of, calls=2)


def test_a_list_of_layers_may_be_a_sequence(both, family):
    if family != "rosinality":
        pytest.skip("only rosinality's generator has a list")
    for program in both.programs:
        program.generator.convs = torch.nn.Sequential(*program.generator.convs)
    both.generate()
    assert families.recordings()


def test_a_replaced_callee_of_the_repository_is_called(both, monkeypatch):
    both.generate()
    gradfix = actions.gradfix_of(both.programs[0])
    original = gradfix.conv2d
    monkeypatch.setattr(gradfix, "conv2d", lambda *given, **named: original(*given, **named).flip(-1))
    both.generate()
    both.train(sides.generator_loss, calls=1)


def test_another_thread_never_draws_the_same_numbers_twice(gans, kernel_device):
    _, (generator, discriminator), (z, _) = gans()

    def step():
        scores = [judge(discriminator, draw(generator.requires_grad_(), z, random=True)).sum() for _ in range(2)]
        sum(scores).backward()  # One of the forward passes has to be computed again.

    for _ in range(3):
        step()
    drawn, done = [], threading.Event()

    def keep_drawing():
        while not done.wait(1e-4):
            drawn.append(torch.rand(4, dtype=torch.float64, device=kernel_device))

    thread = threading.Thread(target=keep_drawing)
    thread.start()
    try:
        for _ in range(40 if kernel_device.type == "cuda" else 2):
            step()
    finally:
        done.set()
        thread.join()
    assert len({tuple(numbers.tolist()) for numbers in drawn}) == len(drawn) > 20


def test_queued_replays_keep_their_noise_when_another_call_is_captured(pair, kernel_device):
    z, images = latents(pair[0]), []
    for network in pair:
        torch.manual_seed(1)
        made = [draw(network, z, random=True) for _ in range(3)]
        if kernel_device.type == "cuda":
            torch.cuda._sleep(10**9)
        made += [draw(network, z, random=True) for _ in range(40 if kernel_device.type == "cuda" else 1)]
        images.append(made + [draw(network, z[:1], random=True) for _ in range(4)])
    for got, want in zip(images[1], images[0]):
        families.assert_same(got, want)


def test_as_written_reaches_every_thread_and_keeps_the_graphs(pair, launches):
    plain, fast = pair
    z, results = latents(plain), []
    for _ in range(sides.CALLS):
        draw(fast, z)
    graphs = families.recordings()
    with fusedops.as_written():
        thread = threading.Thread(target=lambda: results.append(draw(fast, z)))
        thread.start()
        thread.join()
        assert "modulate" not in launches(draw, fast, z)
    assert torch.equal(results[0], draw(plain, z))
    assert families.recordings() == graphs > 0


def test_graphs_can_be_switched_off(pair, launches, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_GRAPHS", "0")
    for _ in range(sides.CALLS):
        assert "modulate" in launches(draw, pair[1], latents(pair[1]))
    assert not families.recordings()


def test_a_kept_loss_holds_no_input(gans):
    _, (_, discriminator), (_, reals) = gans()
    total, inputs = 0, []
    for _ in range(sides.CALLS):
        batch = reals.clone()
        inputs.append(torch.multiprocessing.reductions.StorageWeakRef(batch.untyped_storage()))
        loss = judge(discriminator.requires_grad_(), batch).sum()
        loss.backward()
        total += loss
    del batch
    assert all(reference.expired() for reference in inputs[:-2] + inputs[-1:])


def test_a_weight_is_read_once_a_call(pair):
    """Spectral normalisation takes one step of power iteration each time."""
    z, images = latents(pair[0]), []
    for network in pair:
        torch.manual_seed(1)
        layer = layers(network.train())[1]
        torch.nn.utils.parametrizations.spectral_norm(getattr(layer, "conv", layer), dim=1)
        images.append([draw(network, z) for _ in range(sides.CALLS)][-1])
    families.assert_same(images[1], images[0])
    for (name, want), got in zip(pair[0].named_buffers(), pair[1].buffers()):
        if name.endswith("w_avg"):  # ADA's mapping updates it in training mode, from results that are rounded.
            families.assert_same(got, want)
        else:
            assert torch.equal(got, want)


def test_a_network_may_hold_a_scripted_layer_and_a_sparse_tensor(both):
    for program in both.programs:
        program.layer(0).register_buffer("sparse", torch.eye(2, device=program.device).to_sparse(), persistent=False)
        program.layer(1).scripted = torch.jit._script.script(torch.nn.ReLU())
    z = latents(both.programs[0].generator)
    families.assert_same(*(draw(program.generator, z) for program in both.programs))
