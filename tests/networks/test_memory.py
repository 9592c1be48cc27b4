"""What graphs hold comes back when the program wants it, and running out of memory in our code costs it nothing."""

import contextlib
import gc
import itertools

import pytest
import torch

from fusedops.graphs import cuda, policy
from fusedops.graphs.nested import bytes_of
from fusedops.networks import evaluation
from fusedops.networks.plans import Plan
from fusedops.networks.state import learned
from fusedops.ops import styled_act
from fusedops.ops.training import convolution
from tests.networks import sides
from tests.networks.families import assert_same, draw, latents, layers, on_a_gpu, recordings

pytestmark = pytest.mark.usefixtures("with_graphs")


def generate(network):
    for _ in range(sides.CALLS):
        images = draw(network, latents(network))
    return images


@on_a_gpu
@pytest.mark.parametrize("ending", ["del", "cpu"])
def test_graphs_go_with_their_weights_though_another_network_lives_on(build, kernel_device, ending):
    (_, small), (_, large) = build(kernel_device), build(kernel_device)
    generate(small)
    generate(large)
    assert recordings()
    if ending == "cpu":
        large.cpu()
    else:
        del large
        gc.collect()
    assert not recordings()


@on_a_gpu
def test_a_kept_loss_holds_no_graph(build, kernel_device, bytes_in_pools):
    before = torch.cuda.memory_allocated()
    network = build(kernel_device)[1]
    z = latents(network).requires_grad_()
    for _ in range(sides.CALLS):
        loss = draw(network, z).sum()
        loss.backward()
    assert recordings()
    del network
    gc.collect()
    assert not recordings()
    torch.cuda.empty_cache()
    assert not bytes_in_pools()
    assert torch.cuda.memory_allocated() - before < 1 << 27  # cuBLAS's workspaces.


@on_a_gpu
def test_emptying_the_cache_frees_every_pool(pair, monkeypatch, bytes_in_pools):
    monkeypatch.setattr(policy, "LEAST_SLAB", 0)
    generate(pair[1])
    assert bytes_in_pools()
    torch.cuda.empty_cache()
    assert not bytes_in_pools()
    z = latents(pair[1])
    for _ in range(8):
        assert_same(draw(pair[1], z), draw(pair[0], z))
    assert recordings()


@on_a_gpu
def test_the_bound_obeys_the_programs_fraction(pair, kernel_device):
    generate(pair[1])
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(0.05)
    try:
        assert not recordings()
        assert cuda.memory(torch.device("cuda", 0))[1] == pytest.approx(0.05 * total, rel=0.01)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def out_of_memory_at(monkeypatch, owner, name, call):
    original, calls = getattr(owner, name), []

    def sometimes(*arguments):
        calls.append(name)
        if len(calls) == call:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return original(*arguments)

    monkeypatch.setattr(owner, name, sometimes)
    return calls


def test_a_call_that_runs_out_of_memory_frees_the_graphs_and_runs_as_written(pair, monkeypatch, family):
    """By then it has drawn noise, or moved an average."""
    generate(pair[1])
    z, options, seen = latents(pair[0], 3), {"update_emas": True} if "stylegan3" in family else {}, []
    calls = out_of_memory_at(monkeypatch, styled_act, "launch", 3)
    for network in pair:
        for layer in layers(network):
            layer.magnitude_ema_beta = 0.5
        torch.manual_seed(1)
        seen.append([draw(network, z, True, **options), torch.rand(3, device=z.device), *network.buffers()])
    assert len(calls) == 3
    assert not recordings()
    torch.testing.assert_close(seen[1], seen[0], rtol=1e-4, atol=1e-4)


def test_so_does_a_backward_pass(gans, monkeypatch):
    calls = out_of_memory_at(monkeypatch, convolution, "_weights_gradient", 2)
    sides.Sides(gans).train(sides.discriminator_loss, calls=2)
    assert len(calls) >= 2


@pytest.mark.usefixtures("as_by_default")
@pytest.mark.parametrize(("need", "is_fused"), [(0, True), (0.3, False), (0.6, False), (1, True)])
def test_a_gradient_runs_as_written_if_its_snapshot_would_outweigh_the_saving(gans, monkeypatch, need, is_fused):
    """The need is in multiples of the weights. It is 0 where torch keeps no count."""
    both = sides.Sides(gans)
    discriminator = both.programs[1].discriminator
    size = need * bytes_of([*discriminator.parameters(), *discriminator.buffers(), torch.empty(2, *both.shape[1:])])

    @contextlib.contextmanager
    def counted(plan, path):
        yield
        plan.similar.needs[path] = int(size)

    monkeypatch.setattr(evaluation, "_sampling_memory", counted)
    both.train(sides.discriminator_loss)
    assert isinstance(learned.outcomes[discriminator], Plan) == is_fused


@on_a_gpu
@pytest.mark.usefixtures("bytes_in_pools")
def test_a_capture_leaves_nothing_allocated(pair):
    """Such as a workspace of cuBLAS for each of its streams."""
    generate(pair[0])
    before = torch.cuda.memory_allocated()
    generate(pair[1])
    assert recordings()
    assert torch.cuda.memory_allocated() - before < 1 << 20


@on_a_gpu
def test_beside_a_stream_of_the_programs_own_nothing_is_left_allocated(pair, kernel_device, bytes_in_pools):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.mm(*torch.ones(2, 64, 64, device=kernel_device))
    generate(pair[0])
    before = torch.cuda.memory_allocated()
    generate(pair[1])
    assert not recordings()
    assert not bytes_in_pools()
    assert torch.cuda.memory_allocated() - before < 1 << 20


@on_a_gpu
def test_graphs_begin_once_the_programs_stream_holds_nothing(pair, kernel_device):
    with torch.cuda.stream(torch.cuda.Stream()):
        batch = torch.ones(64, 64, device=kernel_device)
    generate(pair[1])
    assert not recordings()
    del batch
    for _ in range(4):
        generate(pair[1])
    assert recordings()


@on_a_gpu
@pytest.mark.usefixtures("bytes_in_pools")
@pytest.mark.parametrize("allocates", [True, False])
def test_a_graph_of_the_programs_own_keeps_its_workspace(pair, kernel_device, monkeypatch, allocates):
    x, graph, clearings = torch.randn(64, 64, device=kernel_device), torch.cuda.CUDAGraph(), []
    y, stream = None if allocates else torch.empty_like(x), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.mm(x, x)
    with torch.cuda.graph(graph, stream=stream):
        y = torch.mm(x, x, out=y)
    with monkeypatch.context() as patch:
        patch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: clearings.append(1))
        generate(pair[1])
        torch.cuda.empty_cache()
    graph.replay()
    assert not clearings
    assert torch.equal(y, torch.mm(x, x))


@pytest.mark.usefixtures("as_by_default")
def test_of_the_generators_only_stylegan3_r_can_be_too_small_for_its_snapshot(pair, monkeypatch, family):
    plain, fast = pair
    counts = itertools.count(step=8)
    monkeypatch.setattr(cuda, "allocated", lambda _: next(counts))
    z = latents(plain).requires_grad_()
    assert_same(*(draw(network, z) for network in (fast, plain)))
    assert isinstance(learned.outcomes[getattr(fast, "synthesis", fast)], Plan) == (family != "stylegan3-r")
