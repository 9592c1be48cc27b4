"""What the interface to CUDA does that needs no GPU. tests/networks/test_graphs.py has the rest."""

import gc
import types

import pytest
import torch

from fusedops.graphs import cuda

pytestmark = pytest.mark.skipif(not cuda.IS_SUPPORTED, reason="graphs need torch 2.3")
CPU = torch.device("cpu")


def test_nothing_is_replayed_or_counted_on_the_cpu():
    assert (cuda.can_replay_on(CPU), cuda.allocated(CPU)) == (False, 0)


def test_emptying_the_cache_does_not_start_cuda():
    before = torch.cuda.is_initialized()
    cuda.empty_cache()
    assert torch.cuda.is_initialized() == before


def test_an_input_is_not_filled_in_deterministic_mode():
    torch.use_deterministic_algorithms(True)
    try:
        tensor = cuda._allocate(cuda.Input((3, 50), torch.int32), CPU)
        filled = torch.empty(3, 50, dtype=torch.int32)
    finally:
        torch.use_deterministic_algorithms(False)
    assert (tensor.shape, tensor.stride(), tensor.dtype) == (filled.shape, filled.stride(), filled.dtype)
    assert not torch.equal(tensor, filled)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, getattr(torch, "inference_mode", None)])
def test_a_later_replay_leaves_an_earlier_result_alone(mode):
    own, doubled = torch.zeros(2), torch.zeros(2)
    work = types.SimpleNamespace(replay=lambda: torch.mul(own, 2, out=doubled))
    graph = cuda.Graph(work, [own], (doubled, [own, doubled], 7))
    with mode():
        given = torch.ones(2, requires_grad=True)
        first, second = graph.replay([given]), graph.replay([given + 1])
    assert (first[0].tolist(), second[0].tolist(), first[2]) == ([2, 2], [4, 4], 7)
    assert first[1][0] is given
    assert first[1][1] is first[0]
    assert not own.requires_grad


@pytest.mark.parametrize("collects", [True, False])
def test_a_failed_capture_leaves_the_collector_as_it_was(collects):
    def capture():
        with cuda._without_collecting():
            raise RuntimeError(f"collects: {gc.isenabled()}")

    (gc.enable if collects else gc.disable)()
    try:
        with pytest.raises(RuntimeError, match="collects: False"):
            capture()
        assert gc.isenabled() == collects
    finally:
        gc.enable()


def test_the_graphs_hear_of_the_allocator_in_order(monkeypatch):
    heard = []
    for name in ("_cuda_emptyCache", "_accelerator_emptyCache", "_cuda_setMemoryFraction"):
        monkeypatch.setattr(torch._C, name, lambda *given: heard.append(given), raising=False)
    monkeypatch.setattr(cuda, "_fractions", {})
    cuda.watch_allocator(lambda: heard.append(dict(cuda._fractions)))
    torch._C._cuda_emptyCache()
    torch._C._cuda_setMemoryFraction(0.5, 1)
    assert heard == [{}, (), (0.5, 1), {1: 0.5}]


@pytest.mark.parametrize(
    ("pool", "stream", "size", "state", "is_freed"),
    [
        ((0, 0), 0, 1 << 25, "active_allocated", True),
        ((0, 0), 77, 1 << 25, "active_allocated", False),
        ((0, 0), 77, 1 << 17, "active_allocated", False),
        ((0, 0), 77, 1 << 25, "inactive", True),
        ((0, 0), 77, 512, "active_allocated", True),
        ((0, 1), 77, 1 << 25, "active_allocated", True),
        ((0, 2), 77, 1 << 25, "inactive", False),
    ],
)
def test_workspaces_stay_while_another_graph_might_use_one(monkeypatch, pool, stream, size, state, is_freed):
    segment = {"segment_pool_id": pool, "stream": stream, "blocks": [{"size": size, "state": state}]}
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: [segment])
    monkeypatch.setattr(cuda, "_our_pools", {(0, 1)})
    assert cuda.can_free_cublas_workspaces() == is_freed
