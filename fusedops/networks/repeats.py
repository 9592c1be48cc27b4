"""Repeats a planned call that needs no gradient from a tape, where it has no graph."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Sequence

import torch
from torch import Tensor

from fusedops._compat import TORCH_VERSION, without_autocast
from fusedops.graphs.nested import refilled, tensors_in
from fusedops.networks import log
from fusedops.networks.draws import Draws
from fusedops.networks.evaluation import Gradients
from fusedops.networks.plans import Path, Plan

ARE_SUPPORTED = TORCH_VERSION >= (2, 1)
if TYPE_CHECKING or ARE_SUPPORTED:
    from fusedops.ops import tapes

# A layer is recorded at its second call. A whole network waits to see whether it gets a graph.
_CALLS_BEFORE_RECORDING, _CALLS_WITHOUT_A_GRAPH = 2, 4


def _with_draws(plan: Plan, inputs: Sequence[Tensor], draws: Draws) -> list[Tensor]:
    return [*inputs, *map(draws.take, plan.draws or ())]


def is_due(plan: Plan, inputs: Sequence[Tensor]) -> bool:
    """Counts a fused call. An earlier one has shown what it draws."""
    plan.fused_calls += 1
    if (
        not ARE_SUPPORTED
        or plan.needs_grad
        or plan.method.finish
        or plan.draws is None
        or plan.tape
        or plan.why_no_tape
    ):
        return False
    least = _CALLS_BEFORE_RECORDING if plan.pool is None else _CALLS_WITHOUT_A_GRAPH
    return plan.fused_calls >= least and tapes.are_aligned(inputs)


def record(plan: Plan, inputs: Sequence[Tensor], draws: Draws) -> Any:
    """Runs the call."""
    given = _with_draws(plan, inputs, draws)
    recorder = tapes.Recorder(given)
    with recorder.recording():
        result = plan.run(inputs, plan.mode(True, draws.again()))
    plan.tape, plan.why_no_tape = recorder.tape(tensors_in(result)), recorder.obstacle
    log.note(plan.function, "is repeated from a tape" if plan.tape else f"has no tape: {plan.why_no_tape}")
    return result


def can_repeat(plan: Plan, inputs: Sequence[Tensor]) -> bool:
    return plan.tape is not None and tapes.are_aligned(inputs)


def repeat(plan: Plan, inputs: Sequence[Tensor], draws: Draws) -> Any:
    assert plan.tape is not None
    with without_autocast(inputs[0]):  # The tape has its casts.
        return refilled(plan.result, plan.tape.run(_with_draws(plan, inputs, draws)))


def evaluate(plan: Plan, inputs: Sequence[Tensor], _: Path, __: Sequence[Tensor], draws: Draws) -> Gradients:
    """As `evaluation.evaluate`. A check's own copy of an input may have other strides than the tape expects."""
    fitted = [
        t if t.stride() == strides else torch.empty_strided(t.shape, strides, dtype=t.dtype, device=t.device).copy_(t)
        for t, strides in zip(map(Tensor.detach, inputs), plan.strides)
    ]
    return list(tensors_in(repeat(plan, fitted, draws)))
