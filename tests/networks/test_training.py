"""Accelerated training ends up where the author's code takes it."""

import gc
import random
import statistics
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fusedops.networks import modes, training
from fusedops.ops import modulated_conv2d
from fusedops.ops.training import convolution
from tests.helpers import needs_torch, skip_without_convolutions
from tests.networks.actions import Program, gradfix_of
from tests.networks.families import assert_same, difference, draw, judge, layers, pickled_names
from tests.networks.training import CLOSE, PHASES, gradients_of, loss_of

pytestmark = needs_torch(2, 0)


@pytest.fixture
def mixed(gans, family, kernel_device, is_real_on_cpu):
    if family == "rosinality" or is_real_on_cpu:
        pytest.skip("this network has no mixed precision here")
    skip_without_convolutions(torch.float16, kernel_device)
    return gans(half=True)


@pytest.mark.parametrize("phase", PHASES)
def test_each_phase_has_the_same_gradients(gans, phase):
    plain, fast, data = gans()
    assert difference(gradients_of(phase, *fast, *data), gradients_of(phase, *plain, *data)) < CLOSE
    for ours, theirs in zip(fast, plain):
        for (name, got), want in zip(ours.named_parameters(), theirs.parameters()):
            if want.grad is not None and want.grad.abs().max() > 1e-6:
                assert difference(got.grad, want.grad) < 30 * CLOSE, name


@pytest.mark.parametrize("phase", PHASES)
def test_each_phase_leaves_the_same_parameters_without_a_gradient(gans, phase, kernel_device, family, is_real_on_cpu):
    """Adam skips those, but a gradient of zero would shrink its second moment and so lengthen later steps."""
    if is_real_on_cpu and "stylegan3" in family and phase == "path length":
        pytest.skip("the authors' CPU reference gives the last bias zeros, where their GPU code gives it none")
    plain, fast, data = gans()

    def skipped(networks):
        gradients_of(phase, *networks, *data)
        return {name for name, p in torch.nn.ModuleList(networks).named_parameters() if p.grad is None}

    want = skipped(plain)
    for _ in range(5 if kernel_device.type == "cuda" else 1):  # The last are replayed.
        assert skipped(fast) == want


def test_a_layer_has_one_backward_launch_for_its_weights_and_one_for_each_pass(gans, launches, family):
    _, fast, data = gans()
    count, names = len(layers(fast[0])), launches(gradients_of, "generator", *fast, *data)
    assert names.count("modulate_backward") == count
    assert names.count("residual_block") >= 3
    # The discriminator changes the layout once at each end.
    assert names.count("styled_act_backward") == (2 * count if "stylegan3" in family else count + 1) + 2


def test_it_can_be_switched_off(gans, launches, monkeypatch):
    _, fast, data = gans()
    monkeypatch.setenv("FUSEDOPS_ACCELERATE_TRAINING", "0")
    assert not {"styled_act", "modulate"} & set(launches(gradients_of, "generator", *fast, *data))
    assert "styled_act" not in launches(torch.no_grad()(judge), fast[1], data[1])


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.usefixtures("mixed")
def test_mixed_precision_is_as_accurate_as_the_authors(gans, phase):
    """In a network this small, the few activations that change sides by chance make either side's error vary tenfold.
    So the layers have no kinks where that can be set, and the median of several networks counts.
    benchmarks/training.py measures whole networks as they are."""
    ratios = []
    for _ in range(9):
        plain, fast, data = gans(half=True, batch=2)
        for module in (part for network in (*plain, *fast) for part in network.modules()):
            straight = {"activation": "linear", "conv_clamp": None}
            vars(module).update({name: value for name, value in straight.items() if hasattr(module, name)})
        want = gradients_of(phase, *plain, *data, force_fp32=True)
        ours, theirs = (difference(gradients_of(phase, *networks, *data), want) for networks in (fast, plain))
        ratios.append(ours / theirs)
    assert 0 < statistics.median(ratios) <= 1.5


def test_only_a_mixed_network_without_tf32_splits_its_products(mixed, monkeypatch, forget):
    _, fast, data = mixed
    calls, whole = [], convolution.convolution
    monkeypatch.setattr(convolution, "convolution", lambda *a, **k: calls.append(1) or whole(*a, **k))
    want = [gradients_of(phase, *fast, *data) for phase in PHASES]
    assert not calls
    monkeypatch.setattr(modulated_conv2d, "tf32_switches", lambda: (False, False))
    forget()  # Plans know torch's switch, and not this one.
    gradients_of("generator", *fast, *data, force_fp32=True)
    assert not calls
    monkeypatch.setenv("FUSEDOPS_GRAPHS", "0")  # A replay calls nothing.
    is_all_half = all(getattr(layer, "use_fp16", False) for layer in layers(fast[0]))  # A real StyleGAN3 this small is.
    for phase, wanted in zip(PHASES, want):
        assert difference(gradients_of(phase, *fast, *data), wanted) < 0.05
        assert bool(calls) != (is_all_half and phase == "path length")
        calls.clear()
    assert modes.outer() is None


def test_the_losses_agree_over_a_run(gans, request, family):
    """The rate is the papers'. A change of 1e-5 in a real network's weights then moves its own losses by up to 1%, and
    by 7% at five times the rate. A real StyleGAN3's move by up to 12%, so it gets a fifth of the rate. They then move
    by 0.4% at most, and the training itself moves them by over 10%."""
    *sides, data = gans()
    histories, real = [], request.config.getoption("--family")
    rate = 0.0004 if real and "stylegan3" in family else 0.002
    for networks in sides:
        torch.manual_seed(2)
        optimizers = [torch.optim.Adam(network.parameters(), rate, (0.0, 0.99), eps=1e-3) for network in networks]
        losses = []
        for step in range(6):
            for phase in PHASES[:: 1 if step % 3 == 0 else 2]:
                optimizer = optimizers[phase in PHASES[2:]]
                optimizer.zero_grad()
                for _ in range(2):  # The gradients of two batches add up.
                    loss = loss_of(phase, *networks, torch.randn_like(data[0]), data[1])
                    loss.backward()
                optimizer.step()
                losses.append(loss.item())
        histories.append(losses)
    assert histories[1] == pytest.approx(histories[0], rel=0.02 if real else 0.004, abs=1e-3)
    assert pickled_names(sides[1]) == pickled_names(sides[0])


def test_a_projection_moves_the_latent_and_the_noise_alone(gans, launches):
    *sides, (z, target) = gans(batch=1)
    results = []
    for generator, _ in sides:
        noises = [t.requires_grad_() for name, t in generator.eval().named_buffers() if "noise" in name]
        loss = (draw(generator, z.requires_grad_()) - target).square().sum()
        results.append(torch.cat([t.flatten() for t in torch.autograd.grad(loss, [z, *noises])]))
    assert difference(results[1], results[0]) < CLOSE
    with torch.profiler.profile(record_shapes=True) as profile:
        draw(sides[1][0], z).sum().backward()
    assert not [
        event
        for event in profile.events()
        if event.name == "aten::convolution_backward" and event.concrete_inputs[-1][1]
    ]


def test_an_optimizer_may_step_before_a_backward_pass(gans, family):
    """As far as the authors' code allows that. On a GPU, the later rounds would be graphs otherwise."""
    *sides, (z, _) = gans()
    for _ in range(4):
        results, leaf = [], z.clone().requires_grad_()
        for networks in sides:
            loss = judge(networks[1], draw(networks[0], leaf)).sum()
            for network in networks[family != "rosinality" :]:
                for parameter in network.parameters():
                    parameter.mul_(1.1)
            results += torch.autograd.grad(loss, leaf)
        assert difference(results[1], results[0]) < CLOSE


def test_path_length_reaches_the_latents_that_are_returned(gans, family):
    if family != "rosinality":
        pytest.skip("only rosinality's generator returns its latents")
    *sides, (z, _) = gans()
    for seed in range(4):
        results = []
        for generator, _ in sides:
            random.seed(seed)
            generator.requires_grad_().zero_grad()
            image, latent = generator([z, -z], True, randomize_noise=False)
            torch.autograd.grad(image.sum(), latent, create_graph=True)[0].square().sum().backward()
            results.append(torch.cat([p.grad.flatten() for p in generator.convs.parameters() if p.dim() == 5]))
        assert difference(results[1], results[0]) < CLOSE


def test_frozen_layers_get_no_gradient(gans):
    *sides, (z, _) = gans()
    results = []
    for networks in sides:
        parameters = [p.requires_grad_(i % 3 == 0) for network in networks for i, p in enumerate(network.parameters())]
        trained = [p for p in parameters if p.requires_grad]
        found = torch.autograd.grad(judge(networks[1], draw(networks[0], z)).sum(), trained, allow_unused=True)
        results.append(found)
    for got, want in zip(results[1], results[0]):
        assert (got is None) == (want is None)
        assert want is None or not want.any() or difference(got.contiguous(), want.contiguous()) < 30 * CLOSE
        assert want is None or got.is_contiguous() or not want.is_contiguous()


def test_no_weight_gradients_is_obeyed(gans, monkeypatch):
    _, (generator, discriminator), (_, reals) = gans()
    gradfix = gradfix_of(Program(generator, discriminator))
    monkeypatch.setattr(gradfix, "enabled", True)
    scores = judge(discriminator.requires_grad_(), reals)
    monkeypatch.setattr(gradfix, "weight_gradients_disabled", True)
    scores.sum().backward()
    first = next(module for module in discriminator.modules() if getattr(module, "bias", None) is not None)
    assert all(p.grad is None for p in next(discriminator.children()).parameters() if p.dim() == 4)
    assert first.bias.grad.any()


@pytest.mark.parametrize("kind", ["register_forward_hook", "register_full_backward_hook"])
def test_hooks_see_what_they_saw(gans, kind):
    *sides, data = gans()
    names = ("SynthesisLayer", "StyledConv", "Conv2dLayer", "EqualConv2d", "DiscriminatorBlock", "ResBlock")
    for name in {type(module).__name__ for network in sides[0] for module in network.modules()}.intersection(names):
        records = [], []
        for networks, seen in zip(sides, records):
            chosen = [module for network in networks for module in network.modules() if type(module).__name__ == name]
            if kind != "register_forward_hook":  # The author's blocks change some of these results in place.
                chosen = [module for module in chosen if getattr(module, "bias", True) is not None]

            def keep(_, __, result, seen=seen):
                seen.append((result[0] if isinstance(result, tuple) else result).detach().clone())

            handles = [getattr(module, kind)(keep) for module in chosen]
            gradients_of("generator", *networks, *data)
            for handle in handles:
                handle.remove()
        assert len(records[0]) == len(records[1]) == len(chosen)
        for got, want in zip(records[1], records[0]):
            is_forward = kind == "register_forward_hook"
            assert difference(*(t if is_forward else t.contiguous() for t in (got, want))) < 30 * CLOSE


def test_moving_averages_are_updated(gans, launches, family):
    if "stylegan3" not in family:
        pytest.skip("only StyleGAN3's layers keep one")
    (plain, _), (fast, _), (z, _) = gans()
    before = layers(fast)[1].magnitude_ema.clone()
    for network in (plain, fast):
        for layer in layers(network):
            layer.magnitude_ema_beta = 0.75
    assert_same(draw(fast, z, update_emas=True), draw(plain, z, update_emas=True))
    for ours, theirs in zip(layers(fast), layers(plain)):
        assert_same(ours.magnitude_ema, theirs.magnitude_ema)
    assert layers(fast)[1].magnitude_ema != before
    assert launches(draw, fast, z, update_emas=True).count("filtered_lrelu") >= len(layers(fast))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(gans, reentrant):
    *sides, (z, _) = gans()
    results = []
    for generator, discriminator in sides:
        leaf = z.clone().requires_grad_()
        checkpoint(
            lambda z, g=generator, d=discriminator: judge(d, draw(g, z)), leaf, use_reentrant=reentrant
        ).sum().backward()
        results.append(leaf.grad)
    assert difference(results[1], results[0]) < CLOSE


@pytest.mark.parametrize("phase", PHASES)
def test_a_backward_pass_frees_what_was_kept_without_the_collector(gans, phase):
    _, fast, data = gans()
    kept = []

    def pack(tensor):
        own = tensor.detach()
        kept.append(weakref.ref(own))
        return own

    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            loss_of(phase, *fast, *data).backward()
        assert kept
        assert not [reference for reference in kept if reference() is not None]
    finally:
        gc.enable()


@pytest.mark.parametrize("retains", [False, True])
@pytest.mark.parametrize("phase", ["discriminator", "r1"])
def test_a_backward_pass_can_be_taken_again_after_an_interrupt_and_an_edit(gans, monkeypatch, phase, retains):
    """As in a notebook. The interrupt comes while the call has given up its copy of the weights."""
    monkeypatch.setattr(training, "_LARGE_CALL", float("inf"))
    plain, fast, (_, reals) = gans()
    gradients = []
    for _, discriminator in (plain, fast):
        y = judge(discriminator.requires_grad_(), reals.requires_grad_())
        if phase == "r1":
            (y,) = torch.autograd.grad(y, reals, torch.ones_like(y), create_graph=True)
        incoming = torch.ones_like(y)
        if discriminator is fast[1]:
            interrupting = mock.patch.object(convolution, "_weights_gradient", side_effect=KeyboardInterrupt)
            with interrupting, pytest.raises(KeyboardInterrupt):
                y.backward(incoming, retain_graph=retains)
        for weight in discriminator.parameters():
            weight.data.mul_(1.5)
        y.backward(incoming)
        gradients.append(torch.cat([p.grad.flatten() for p in discriminator.parameters() if p.grad is not None]))
    assert difference(*gradients) < CLOSE
