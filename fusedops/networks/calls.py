"""Runs one planned call by the quickest route that is trusted: as a graph, from a tape, fused, or else as written."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from torch import Tensor

from fusedops.graphs import policy, slots
from fusedops.graphs.nested import refilled
from fusedops.networks import checks, evaluation, repeats, replays, training, trials
from fusedops.networks.checks import Route
from fusedops.networks.draws import Draws
from fusedops.networks.plans import Level, Path, Plan
from fusedops.networks.state import learned
from fusedops.networks.steps import AsWritten, Unusual

_LEAST_WITHOUT_A_TAPE = 1 << 24  # Elements. With fewer, a layer's Python takes longer than fusing saves the GPU.


def _paths_to_check(plan: Plan) -> tuple[Path, ...]:
    """A node's derivatives are checked when the program takes them. Plain autograd gives no such chance."""
    if plan.is_one_node or not plan.needs_grad:
        return ((),)
    first = Level((0,))
    return (), (first,), (first, Level((len(plan.requires_grad),)))


def _replayed(plan: Plan, inputs: list[Tensor], draws: Draws) -> Any:
    graphs = replays.Replays(plan, inputs)
    exist = graphs.exist()
    if not (exist or graphs.are_worth_capturing()):
        raise slots.NoGraph
    paths = ((), *graphs.paths) if plan.is_one_node else _paths_to_check(plan)
    if not checks.allow(plan, inputs, Route.GRAPH, paths, graphs.evaluate, is_ours_first=exist):
        raise slots.NoGraph
    if not graphs.exist():
        graphs.capture()
    plan.is_replayed = True
    if plan.is_one_node:
        return training.call(plan, inputs, draws, graphs)
    return plan.end(graphs.forward(inputs, draws), inputs)


def _fused(plan: Plan, inputs: list[Tensor], draws: Draws) -> Any:
    if plan.function in learned.distrusted:
        return AsWritten("it has failed a check")
    plan.is_replayed, tape = False, repeats.Repeats(plan) if repeats.can_repeat(plan, inputs) else None
    if tape:
        is_trusted = checks.allow(plan, inputs, Route.TAPE, ((), *tape.paths), tape.evaluate)
    else:
        ours = functools.partial(evaluation.evaluate, plan)
        is_trusted = checks.allow(plan, inputs, Route.FUSED, _paths_to_check(plan), ours)
    if not is_trusted:
        return AsWritten("it has passed no check")
    if plan.method.is_chain and max(plan.similar.needs.values(), default=policy.LITTLE) >= policy.LITTLE:
        slots.make_room(plan.device)
    is_due = not tape and repeats.is_due(plan, inputs)
    if plan.is_one_node:
        if is_due:
            repeats.record_both_passes(plan, inputs)
        return training.call(plan, inputs, draws, tape)
    if tape:
        return refilled(plan.result, tape.forward(inputs, draws))
    if is_due:
        return repeats.record(plan, inputs, draws)
    with evaluation.measuring(plan, ()):
        result = plan.run(inputs, plan.mode(True, draws))
    plan.remember(result, draws)
    return result


def run(plan: Plan, inputs: list[Tensor]) -> Any:
    """The result, or `AsWritten` if nothing has been done."""
    if plan.calls_before_trial > 1:
        plan.calls_before_trial -= 1
        return AsWritten("it has a `forward` of its own, and these numbers have not been repeated often enough")
    if plan.calls_before_trial:
        plan.obstacle, plan.calls_before_trial = trials.obstacle(plan, inputs), 0
    if plan.obstacle:
        return AsWritten(plan.obstacle)
    if plan.why_no_tape and not plan.method.pool and inputs[0].numel() < _LEAST_WITHOUT_A_TAPE:
        return AsWritten(f"so small a call gains only from a tape, and {plan.why_no_tape}")
    if plan.is_paused():
        return AsWritten("such a call has lately had to be computed again as written")
    if plan.needs_grad and any(map(Tensor.is_inference, inputs)):
        return AsWritten("it needs a gradient, and has a tensor that was made in inference mode")
    draws, averages, failure = Draws(plan.device), None, None
    try:
        averages = plan.copy_averages(inputs)
        if replays.are_possible(plan):
            with contextlib.suppress(slots.NoGraph):
                return _replayed(plan, inputs, draws)
            draws = draws.again()
        return _fused(plan, inputs, draws)
    except Unusual as reason:
        plan.obstacle = str(reason)
    except Exception as error:
        failure = checks.after_failure(plan, error)
    # Only here has the error let go of the tensors in its frames.
    if averages:
        plan.restore_averages(inputs, averages)
    result = plan.run(inputs, plan.mode(False, draws.again()))
    if failure:
        checks.distrust(plan, failure)
    return result
