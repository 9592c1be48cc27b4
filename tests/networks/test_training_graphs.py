"""Calls with a gradient are replayed as CUDA graphs, and no order of calls changes a gradient."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fusedops.graphs import cuda, policy, slots
from fusedops.networks import replays, training
from fusedops.networks.state import learned
from tests.networks import families
from tests.networks.families import difference, draw, has_backward_graphs, judge, latents, on_a_gpu
from tests.networks.training import CLOSE, PHASES, gradients_of

pytestmark = pytest.mark.usefixtures("with_graphs")


@pytest.fixture
def warm(gans):
    """As `gans`, with graphs for every phase."""
    plain, fast, data = gans()
    for phase in PHASES * 3:
        gradients_of(phase, *fast, *data)
    assert has_backward_graphs()
    return plain, fast, data


def gradients_after(program, networks):
    parameters = [p.requires_grad_(network is networks[0]) for network in networks for p in network.parameters()]
    for parameter in parameters:
        parameter.grad = None
    torch.manual_seed(2)
    program(*networks)
    drawn = torch.rand(8, device=parameters[0].device) * 1e-3
    return torch.cat([*(p.grad.flatten() for p in parameters if p.grad is not None), drawn])


def assert_agree(program, plain, fast):
    assert difference(gradients_after(program, fast), gradients_after(program, plain)) < CLOSE


@on_a_gpu
def test_each_phase_is_replayed_on_new_weights_and_data(warm, launches):
    plain, fast, data = warm
    for phase in PHASES * 2:
        for ours, theirs in zip(fast, plain):
            for p, q in zip(ours.parameters(), theirs.parameters()):
                p.data.copy_(q.data.add_(torch.randn_like(q), alpha=0.05))
        fresh = [torch.randn_like(t) for t in data]
        assert difference(gradients_of(phase, *fast, *fresh), gradients_of(phase, *plain, *fresh)) < CLOSE
        assert not {"modulate", "styled_act", "residual_block"} & set(launches(gradients_of, phase, *fast, *fresh))
    assert families.pickled_names(fast) == families.pickled_names(plain)


def test_a_discriminator_takes_channels_last_images(gans, launches):
    """rosinality's augmentation gives those."""
    plain, fast, (z, reals) = gans()
    data = z, reals.contiguous(memory_format=torch.channels_last)
    assert "residual_block" in launches(gradients_of, "R1", *fast, *data)
    for _ in range(4):
        assert difference(gradients_of("R1", *fast, *data), gradients_of("R1", *plain, *data)) < CLOSE
    assert has_backward_graphs()


def test_forward_passes_may_pile_up_and_graphs_be_kept(warm):
    plain, fast, (z, _) = warm

    def program(generator, discriminator):
        losses = [judge(discriminator, draw(generator, z * k, random=True)).square().mean() for k in (1, -1, 0.5)]
        with torch.no_grad():
            draw(generator, z, random=True)
        for loss in (losses[0], losses[2], losses[2], losses[1]):
            loss.backward(retain_graph=True)

    assert_agree(program, plain, fast)


def test_derivatives_that_the_first_calls_did_not_take(warm):
    plain, fast, (z, _) = warm

    def program(generator, discriminator):
        loss = judge(discriminator, draw(generator, z, random=True).tanh()).square().mean()
        slopes = torch.autograd.grad(loss, list(generator.parameters()), create_graph=True, allow_unused=True)
        sum(slope.square().sum() for slope in slopes if slope is not None).sqrt().backward()

    assert_agree(program, plain, fast)


def test_a_backward_pass_outlives_its_graph_and_its_settings(warm):
    plain, fast, (z, _) = warm

    def program(generator, discriminator):
        loss = judge(discriminator, draw(generator, z, random=True).mul_(0.5)).square().mean()
        slots.free_all()
        for layer in families.layers(generator):
            layer.register_forward_hook(lambda *_: pytest.fail("this hook came after the forward pass"))
        loss.backward()

    assert_agree(program, plain, fast)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(gans, reentrant):
    plain, fast, (z, _) = gans()

    def program(generator, discriminator):
        whole = lambda z: judge(discriminator, draw(generator, z, random=True))  # noqa: E731
        checkpoint(whole, z.clone().requires_grad_(), use_reentrant=reentrant).sum().backward()

    for _ in range(5):
        assert_agree(program, plain, fast)


def test_hooks_on_parameters_fire_once_for_each_backward_pass(gans):
    _, fast, data = gans()
    fired = []
    next(fast[1].parameters()).requires_grad_().register_hook(lambda gradient: fired.append(gradient.clone()))
    for _ in range(5):
        gradients_of("discriminator", *fast, *data)
    assert len(fired) == 5
    assert difference(fired[-1], fired[0]) < CLOSE


@on_a_gpu
@pytest.mark.parametrize("obstacle", ["memory", "sync"])
def test_training_goes_on_without_graphs(gans, monkeypatch, obstacle):
    plain, fast, data = gans()
    if obstacle == "memory":
        monkeypatch.setattr(policy, "MEMORY_SHARE", 1e-9)
    else:
        passes, spoil = replays.Replays._passes, cuda.Pass([], lambda _: torch.ones(1, device="cuda").item())
        monkeypatch.setattr(replays.Replays, "_passes", lambda *given: [*passes(*given), spoil])
    for phase in PHASES * 4:
        assert difference(gradients_of(phase, *fast, *data), gradients_of(phase, *plain, *data)) < CLOSE
    assert not has_backward_graphs()


def test_a_phase_that_is_too_large_for_a_graph_never_runs_beside_a_pool(gans, monkeypatch):
    plain, fast, data = gans()
    monkeypatch.setattr(policy, "LITTLE", 0)

    def has_pool_after(phases):
        for phase in phases:
            assert difference(gradients_of(phase, *fast, *data), gradients_of(phase, *plain, *data)) < CLOSE
        return has_backward_graphs()

    assert not has_pool_after(["R1"])
    for similar in learned.similars.values():
        similar.needs.update(dict.fromkeys(similar.needs, 1 << 50))
    assert has_pool_after(["generator"] * 3)
    assert not has_pool_after(["R1"])
    assert not has_pool_after(["generator"] * 5)  # The graphs did not pay, so the next ones wait longer.
    assert has_pool_after(["generator"])


def test_a_rare_phase_runs_without_a_graph_only_once(gans, monkeypatch):
    _, fast, data = gans(batch=2)
    for phase in [*PHASES, *["generator"] * 2, *PHASES]:
        gradients_of(phase, *fast, *data)
    monkeypatch.setattr(training.Visit, "_forward", lambda _: pytest.fail("this call has no graph"))
    monkeypatch.setattr(training.Visit, "_fused", lambda *_: pytest.fail("this derivative has no graph"))
    for phase in PHASES:
        gradients_of(phase, *fast, *data)


def test_the_networks_own_averages_are_updated_once_a_call(gans, family):
    (plain, _), (fast, _), _ = gans()
    for step in range(8):
        z = latents(plain)
        for network in (plain, fast):
            images = draw(network.requires_grad_(step % 2 == 1), z, **{"update_emas": True} if "3" in family else {})
            if images.requires_grad:
                images.sum().backward()
    for got, want in zip(fast.buffers(), plain.buffers()):
        torch.testing.assert_close(got, want)
