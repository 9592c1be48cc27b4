"""Repeats a planned call from a tape, where it has no graph. A whole network's tape may have its backward pass too."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch import Tensor

from fusedops._compat import CAN_RECORD_OPS, is_autocasting, without_autocast
from fusedops.graphs.nested import tensors_in
from fusedops.networks import evaluation, log
from fusedops.networks.draws import Draws
from fusedops.networks.evaluation import Gradients
from fusedops.networks.plans import Path, Plan

ARE_SUPPORTED = CAN_RECORD_OPS
if TYPE_CHECKING or ARE_SUPPORTED:
    from fusedops.ops import tapes

# A layer is recorded at its second call. A whole network waits to see whether it gets a graph.
_CALLS_BEFORE_RECORDING, _CALLS_WITHOUT_A_GRAPH = 2, 4


def _with_draws(plan: Plan, inputs: Sequence[Tensor], draws: Draws) -> list[Tensor]:
    return [*inputs, *map(draws.take, plan.draws or ())]


def _has_one_backward_pass(plan: Plan) -> bool:
    return plan.is_one_node and [len(path) for path in plan.paths] == [1]


def is_due(plan: Plan, inputs: Sequence[Tensor]) -> bool:
    """Counts a fused call. An earlier one has shown what it draws."""
    plan.fused_calls += 1
    if not ARE_SUPPORTED:
        plan.why_no_tape = "tapes need torch 2.1"
    if (
        (plan.needs_grad and not _has_one_backward_pass(plan))
        or plan.method.finish
        or plan.draws is None
        or plan.tape
        or plan.why_no_tape
    ):
        return False
    least = _CALLS_BEFORE_RECORDING if plan.pool is None else _CALLS_WITHOUT_A_GRAPH
    return plan.fused_calls >= least and tapes.are_aligned(inputs)


def _keep(plan: Plan, recorder: tapes.Recorder, results: Sequence[Tensor | None]) -> None:
    plan.tape, plan.why_no_tape = recorder.tape(results), recorder.obstacle
    log.note(plan.function, "is repeated from a tape" if plan.tape else f"has no tape: {plan.why_no_tape}")


def record(plan: Plan, inputs: Sequence[Tensor], draws: Draws) -> Any:
    """Runs the call."""
    given = _with_draws(plan, inputs, draws)
    recorder = tapes.Recorder(given)
    with recorder.recording():
        result = plan.run(inputs, plan.mode(True, draws.again()))
    _keep(plan, recorder, tensors_in(result))
    return result


def record_both_passes(plan: Plan, inputs: Sequence[Tensor]) -> None:
    """On random numbers and an incoming gradient of its own, so that the program sees nothing of it."""
    (path,), generator = plan.paths, torch.Generator(plan.device).manual_seed(0)
    draws, cotangents = Draws(plan.device, generator), evaluation.made_up_cotangents(plan, inputs, path, generator)
    recorder = tapes.Recorder(_with_draws(plan, inputs, draws))
    with recorder.recording(), torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
        stage = evaluation.forward(plan, evaluation.leaves_for(plan, inputs), plan.mode(True, draws.again()))
        recorder.next_part(tensors_in(stage.result), cotangents)
        gradients = evaluation.backward(plan, stage, path, cotangents)
    _keep(plan, recorder, gradients)


def can_repeat(plan: Plan, inputs: Sequence[Tensor]) -> bool:
    is_suited = not plan.needs_grad or _has_one_backward_pass(plan)
    return plan.tape is not None and is_suited and tapes.are_aligned(inputs)


def _fitted(plan: Plan, inputs: Sequence[Tensor]) -> list[Tensor]:
    """A check's own copy of an input may have other strides than the tape expects."""
    return [
        t if t.stride() == strides else torch.empty_strided(t.shape, strides, dtype=t.dtype, device=t.device).copy_(t)
        for t, strides in zip(map(Tensor.detach, inputs), plan.strides)
    ]


class Repeats:
    """For one call. Its methods are those of `replays.Replays`."""

    def __init__(self, plan: Plan) -> None:
        assert plan.tape is not None
        self._plan, self._tape = plan, plan.tape
        self._held: list[Any] | None = None  # What the forward pass has left for the backward one.
        self.paths: tuple[Path, ...] = tuple(plan.paths)

    def can_give(self, path: Path) -> bool:
        return path in self.paths

    def free_memory(self) -> None:
        self._held = None

    def _run(self, given: Sequence[Tensor], part: int, values: list[Any]) -> list[Tensor]:
        """The tape has its own casts."""
        if not (self.paths or is_autocasting()):  # A single layer's call would feel the two contexts.
            return self._tape.run(given, part, values)
        with without_autocast(given[0]), torch.no_grad() if self.paths else contextlib.nullcontext():
            return self._tape.run(given, part, values)

    def forward(self, inputs: Sequence[Tensor], draws: Draws) -> list[Tensor]:
        values = self._tape.blank()
        results = self._run(_with_draws(self._plan, inputs, draws), 0, values)
        if not self.paths:
            return results
        self._held = values
        return [y.detach().clone() for y in results]  # The program may edit what the backward pass reads.

    def derivative(self, inputs: Sequence[Tensor], _: Path, cotangents: Sequence[Tensor], draws: Draws) -> Gradients:
        if self._held is None:
            self.forward(inputs, draws)
        values, self._held = self._held or [], None
        return list(self._run([dy.clone(memory_format=torch.contiguous_format) for dy in cotangents], 1, values))

    def evaluate(self, inputs: Sequence[Tensor], path: Path, cotangents: Sequence[Tensor], draws: Draws) -> Gradients:
        """As `evaluation.evaluate`."""
        own, inputs = Repeats(self._plan), _fitted(self._plan, inputs)
        return own.derivative(inputs, path, cotangents, draws) if path else list(own.forward(inputs, draws))
