"""The side stream gets a result's memory back only once it has waited for all that reads it."""

import weakref

import pytest
import torch

from fusedops.graphs import branch, cuda, policy

pytestmark = pytest.mark.skipif(not cuda.IS_SUPPORTED, reason="graphs need torch 2.3")


class Stream:
    def __init__(self):
        self.events = []

    def wait_for_main(self):
        self.events.append("wait")

    def run(self, work):
        self.events.append("run")
        return work()

    def make(self, name):
        """100 bytes."""
        tensor = branch.on_side_stream(lambda: torch.zeros(25))
        weakref.finalize(tensor.untyped_storage(), self.events.append, f"free {name}")
        return tensor


def test_spent_results_are_freed_once_they_pass_the_room():
    stream = Stream()
    with torch.no_grad(), branch.offering(stream, 150):
        alias = stream.make("kept")[1:].detach()
        for name in "abc":
            stream.make(name)
        assert stream.events == ["wait", "run", "run", "run", "wait", "free a", "free b", "run"]
    assert "free c" in stream.events
    assert "free kept" not in stream.events
    assert len(alias) == 24


def test_a_small_call_has_no_side_stream():
    stream = Stream()
    with torch.no_grad(), branch.offering(stream, policy.room_for_side_stream(50 << 20)):
        assert branch.on_side_stream(lambda: 7) == 7
        branch.side_stream_waits_for_main()
    assert not stream.events
    assert policy.room_for_side_stream(100 << 20) > 0
