"""The keeping of graphs, with no network. On the CPU, tests/host/graphs.py stands in for CUDA."""

import gc
import inspect
import types

import pytest
import torch

from fusedops.graphs import cuda, keys, policy, slots, threads
from fusedops.graphs.policy import Fate
from tests.host import graphs as host_graphs

pytestmark = pytest.mark.skipif(not cuda.IS_SUPPORTED, reason="graphs need torch 2.3")
CPU = torch.device("cpu")


@pytest.fixture
def slot(monkeypatch):
    host_graphs.install(monkeypatch)
    monkeypatch.setattr(slots, "_slots", {})
    monkeypatch.setattr(threads, "sys", types.SimpleNamespace(_current_frames=dict))
    return slots.slot(CPU, "main", is_small=False)


def capture(slot, weight, need=0):
    """Of a product with `weight`, which the graph must not keep alive."""
    key, values = keys.key_for("product", [weight]), weight.clone()
    passes = [cuda.Pass([cuda.Input((2,), torch.float32)], lambda given: given[0] * values)]
    return key, slot.capture(key, {"forward": passes}, need, False, [weight])


def test_a_graph_lasts_as_long_as_its_weights(slot):
    weight = torch.tensor([2.0, 3])
    key, failure = capture(slot, weight)
    assert (failure, slot.replay(key, "forward", [[torch.ones(2)]], None).tolist()) == (None, [2, 3])
    del weight
    gc.collect()
    with pytest.raises(slots.NoGraph):
        slot.replay(key, "forward", [[torch.ones(2)]], None)


def test_only_a_large_pool_makes_way(slot):
    weight, small = torch.ones(2), slots.slot(CPU, "other", is_small=True)
    capture(slot, weight), capture(small, weight)
    slots.make_room(CPU)
    assert slot.recordings
    capture(slot, weight, need=2 * policy.LITTLE)
    assert slots.seconds_to_recapture(CPU) > 0
    slots.make_room(CPU, Fate.RENEW)
    assert (bool(slot.recordings), bool(small.recordings)) == (False, True)


def test_a_capture_that_fails_or_outgrows_the_bound_leaves_nothing(slot, monkeypatch):
    weight = torch.ones(2)
    assert "more than 10%" in capture(slot, weight, need=host_graphs.MEMORY // 2)[1]
    assert slot.pool is None
    monkeypatch.setattr(cuda.GraphPool, "capture", lambda *_: torch.ones(2) + torch.ones(3))
    assert "capturing it failed (The size of tensor" in capture(slot, weight)[1]
    assert slot.pool is None


def test_another_allocator_prevents_a_capture(slot, monkeypatch):
    assert slot.obstacle("key", 0, False) is None
    monkeypatch.setattr(cuda, "has_caching_allocator", lambda: False)
    assert "caching allocator" in slot.obstacle("key", 0, False)


@pytest.mark.parametrize("need", [0, 1 << 30])
def test_no_capture_may_leave_workspaces_behind_and_earlier_graphs_stay(slot, monkeypatch, need):
    first, second = torch.ones(2), torch.ones(2)
    capture(slot, first)
    monkeypatch.setattr(cuda, "can_free_cublas_workspaces", lambda: False)
    assert "own streams or graphs" in slot.obstacle("key", need, False)
    assert "own streams or graphs" in capture(slot, second, need)[1]
    assert len(slot.recordings) == 1


@pytest.mark.parametrize(("name", "arguments"), [("_cuda_emptyCache", ()), ("_cuda_setMemoryFraction", (0.5, 0))])
def test_the_programs_requests_to_the_allocator_free_the_graphs(slot, monkeypatch, name, arguments):
    weight, passed_on = torch.ones(2), []
    monkeypatch.setattr(cuda, "_private", types.SimpleNamespace(**{name: lambda *given: passed_on.append(given)}))
    monkeypatch.setattr(cuda, "_fractions", {})
    cuda.watch_allocator(slots.free_all)
    capture(slot, weight)
    getattr(cuda._private, name)(*arguments)
    assert (slot.recordings, passed_on) == ({}, [arguments])


def test_a_thread_that_cannot_be_held_prevents_a_capture_and_costs_no_graph(slot, monkeypatch):
    first, second = torch.ones(2), torch.ones(2)
    capture(slot, first)
    monkeypatch.setattr(threads.sys, "_current_frames", lambda: {-1: inspect.currentframe()})
    monkeypatch.setattr(threads, "_HARMLESS", set())
    assert capture(slot, second)[1] == threads.MIGHT_USE_GPU
    assert len(slot.recordings) == 1
