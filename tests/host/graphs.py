"""Stands in for fusedops/graphs/cuda.py without a GPU. A replay calls the captured function again.

It holds the rest of the code to a real graph's rules: inputs are copied in, nothing is drawn at random, and a backward
pass finds its forward pass's results only if no other replay has come between. It cannot show what a real graph
freezes, nor anything of streams or of the allocator.
"""

from typing import NamedTuple

import torch

from fusedops.graphs import branch, cuda, threads
from fusedops.graphs.nested import mapped

MEMORY = 80 << 30


class Graph(NamedTuple):
    one: cuda.Pass
    follows: object


class SideStream:
    def wait_for_main(self):
        pass

    def run(self, work):
        return work()


class GraphPool:
    def __init__(self, device, layout):
        self.size, self.layout = max(layout.slab, 1 << 20), layout
        self.last, self.is_closed = None, False

    def capture(self, passes):
        graphs = []
        for one in passes:
            graphs.append(Graph(one, graphs[-1] if graphs else None))
        return graphs

    def replay(self, graph, given):
        assert not self.is_closed
        assert graph.follows is None or graph.follows is self.last
        assert [(t.shape, t.dtype) for t in given] == [(tuple(like.shape), like.dtype) for like in graph.one.inputs]
        self.last, random_state = graph, torch.get_rng_state()
        with torch.inference_mode(False), torch.no_grad(), branch.offering(SideStream(), 1):
            own = [tensor.clone(memory_format=torch.contiguous_format) for tensor in given]
            result = graph.one.function(own)
        assert torch.equal(torch.get_rng_state(), random_state) or threads.might_use_gpu()
        originals = dict(zip(map(id, own), given))
        return mapped(result, lambda tensor: originals.get(id(tensor), tensor.detach().clone()))

    def close(self):
        self.is_closed = True


def install(monkeypatch):
    monkeypatch.setattr(cuda, "GraphPool", GraphPool)
    monkeypatch.setattr(cuda, "can_replay_on", lambda device: True)
    monkeypatch.setattr(cuda, "has_caching_allocator", lambda: True)
    monkeypatch.setattr(cuda, "can_free_cublas_workspaces", lambda: True)
    monkeypatch.setattr(cuda, "memory", lambda device: (MEMORY, MEMORY))
