"""Calls with a gradient are replayed as CUDA graphs, and no order of calls changes a gradient."""

import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fusedops.networks import capture, graphs, training_graphs
from tests.networks import families
from tests.networks.families import difference, draw, judge, latents
from tests.networks.training import CLOSE, PHASES, gradients_of, loss_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not capture.IS_SUPPORTED, reason="needs torch 2.1")]


@pytest.fixture
def kernel_device():
    return torch.device("cuda")


@pytest.fixture
def warm(gans):
    """As `gans`, with graphs for every phase."""
    plain, fast, data = gans()
    for phase in PHASES * 3:
        gradients_of(phase, *fast, *data)
    assert all(device.trains for device in graphs._devices.values())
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


def test_each_phase_is_replayed_on_new_weights_and_data(warm, launches):
    plain, fast, data = warm
    for phase in PHASES * 2:
        for ours, theirs in zip(fast, plain):
            for p, q in zip(ours.parameters(), theirs.parameters()):
                p.data.copy_(q.data.add_(torch.randn_like(q), alpha=0.05))
        fresh = [torch.randn_like(t) for t in data]
        assert difference(gradients_of(phase, *fast, *fresh), gradients_of(phase, *plain, *fresh)) < CLOSE
        assert not {"modulate", "styled_act", "residual_block"} & set(launches(gradients_of, phase, *fast, *fresh))
    assert b"fusedops" not in pickle.dumps(fast)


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
        for device in graphs._devices.values():
            device.release()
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


def test_a_late_edit_is_an_error_and_never_a_wrong_gradient(warm):
    _, fast, data = warm
    loss = loss_of("generator", *fast, *data)
    next(fast[1].parameters()).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("obstacle", ["memory", "sync"])
def test_training_goes_on_without_graphs(gans, monkeypatch, obstacle):
    plain, fast, data = gans()
    if obstacle == "memory":
        monkeypatch.setattr(graphs, "MEMORY_SHARE", 1e-9)
    else:
        bodies = training_graphs._Call.bodies
        spoil = lambda: torch.ones(1, device="cuda").item()  # noqa: E731
        monkeypatch.setattr(training_graphs._Call, "bodies", lambda *given: [*bodies(*given), spoil])
    for phase in PHASES * 4:
        assert difference(gradients_of(phase, *fast, *data), gradients_of(phase, *plain, *data)) < CLOSE
    assert not any(device.trains for device in graphs._devices.values())


def test_a_phase_that_is_too_large_for_a_graph_never_runs_beside_its_pool(gans, monkeypatch):
    plain, fast, data = gans()
    monkeypatch.setattr(graphs, "_PAUSE", 12)
    device = graphs._device()

    def has_pool_after(phases):
        for phase in phases:
            assert difference(gradients_of(phase, *fast, *data), gradients_of(phase, *plain, *data)) < CLOSE
        return graphs.Role.MAIN in device.pools

    assert has_pool_after(["R1", *["generator"] * 4])
    with monkeypatch.context() as patch:
        patch.setattr(graphs, "MEMORY_SHARE", 1e-9)
        assert not has_pool_after(["R1"])
    for _ in range(2):
        assert not has_pool_after(["generator"] * 8)
        assert not has_pool_after(["R1"])
    assert graphs.Role.JUDGE in device.pools
    assert has_pool_after(["generator"] * 14)  # R1 has stopped coming.
    assert not has_pool_after(["R1"])


def test_a_rare_phase_runs_without_a_graph_only_once(gans, launches):
    _, fast, data = gans()
    for phase in [*PHASES, *["generator"] * 2, *PHASES]:
        gradients_of(phase, *fast, *data)
    for phase in PHASES:
        assert not {"modulate_backward", "residual_block"} & set(launches(gradients_of, phase, *fast, *data))


def test_a_pool_that_began_with_a_guess_ends_with_what_it_needs(gans, monkeypatch):
    plain, fast, data = gans()
    slabs, start = [], capture.Pool.__init__
    monkeypatch.setattr(capture, "LITTLE", 0)
    monkeypatch.setattr(capture.Pool, "__init__", lambda pool, *given: slabs.append(given[1]) or start(pool, *given))
    for _ in range(4):
        assert difference(gradients_of("R1", *fast, *data), gradients_of("R1", *plain, *data)) < CLOSE
    guess, need = slabs[:2]
    assert 0 < guess != need > 0


def test_the_memory_of_generations_graphs_is_returned_before_training(gans):
    _, (generator, _), (z, _) = gans()
    with torch.no_grad():
        for _ in range(4):
            draw(generator, z)
    handle = graphs._device().pools[graphs.Role.MAIN]._handle

    def has_idle_pieces():
        pieces = torch.cuda.memory_snapshot()
        return any(piece["segment_pool_id"] == handle and not piece["allocated_size"] for piece in pieces)

    assert has_idle_pieces()
    draw(generator.requires_grad_(), z)
    assert not has_idle_pieces()


def test_a_slab_is_freed_with_its_pool():
    x, slab = torch.randn(64, 64, device="cuda"), 1 << 30

    def body():
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            torch.autograd.grad((leaf @ leaf).sum(), leaf)

    body()
    torch._C._cuda_clearCublasWorkspaces()  # An earlier test may have used the same stream.
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    recorded = capture.Pool([torch.cuda.Stream(), torch.cuda.Stream()], slab).record([body])
    assert torch.cuda.memory_reserved() - before >= slab
    del recorded
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < slab / 4


def test_a_fragmented_pool_is_replaced_by_one_piece(gans, monkeypatch):
    plain, fast, data = gans()
    monkeypatch.setattr(capture.Pool, "is_fragmented", lambda pool: pool.need > 1.2 * pool.slab)
    for phase in PHASES * 7:
        assert difference(gradients_of(phase, *fast, *data), gradients_of(phase, *plain, *data)) < CLOSE
    (device,) = graphs._devices.values()
    assert device.pools[graphs.Role.MAIN].slab > 0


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
