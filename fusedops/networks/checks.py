"""Compares a fused form or a graph with the author's code before it is trusted, and again at growing intervals.

A check is a computation of its own on the inputs of the program's call, and the call itself follows it. It runs on
twins, with a generator of its own, and puts moving averages back, so the program sees nothing of it.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import time
from typing import Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from fusedops import _compat
from fusedops._log import warn
from fusedops._settings import CHECKS
from fusedops.graphs import slots, threads
from fusedops.networks import comparison, evaluation, log, oracle
from fusedops.networks.comparison import Samples
from fusedops.networks.draws import Draws
from fusedops.networks.evaluation import Gradients
from fusedops.networks.plans import Path, Plan
from fusedops.networks.state import learned

# Takes the inputs, a path, its cotangents and the random numbers.
Evaluate = Callable[[Sequence[Tensor], Path, Sequence[Tensor], Draws], Gradients]

# Relative errors in norm. Rounding gives about 1e-3 for a result, and 2e-2 to 6e-2 for a gradient.
_RESULT_TOLERANCE, _GRADIENT_TOLERANCE = 0.01, 0.1
# In a small network, one activation that rounds to the other side of 0 can pass those. That is chance, and a fault is
# not, so a difference counts only if it stays when the arguments are moved a little.
_ATTEMPTS, _JITTER = 3, 2**-5
_ROUNDING = 2**-11  # That of float16 and TF32.
# One for each trial of what rounding does to the author's results. A discriminator's few scores may be near 0, and one
# trial may then show little by chance. A larger incoming gradient shows what the float16 layers lose by underflow.
_TRIAL_GAINS = (1, 16, 1, 1, 1)
_ORDERS = ("its result", "a gradient", "a second derivative")


class Route(str, enum.Enum):  # Every call hashes one, and a plain Enum does that in Python.
    FUSED = "fused form"
    TAPE = "tape"
    GRAPH = "CUDA graph"


class _Trial(NamedTuple):
    """The inputs get rounding errors, and the last incoming gradient is multiplied by a gain."""

    seed: int
    gain: int
    ignores_autocast: bool = False


class _Inconclusive(Exception):
    """The author's code has failed too, or its results are not finite."""


def distrust(plan: Plan, what: str) -> None:
    if plan.function not in learned.distrusted:
        learned.distrusted.add(plan.function)
        slots.free_all()
        warn(
            f"fusedops has stopped accelerating {log.name_of(plan.function)}: {what}. The program gets the results "
            "of the code as written, more slowly. Please report this as a bug, with the output of "
            "`fusedops doctor --json`."
        )


@contextlib.contextmanager
def _without_cudnn_trials() -> Iterator[None]:
    """Timing every kernel for convolutions that run once would take longer than all the rest of a check."""
    was_on = torch.backends.cudnn.benchmark
    _compat.set_cudnn_benchmark(False)
    try:
        yield
    finally:
        if was_on:  # Otherwise this could undo what another thread's check has put back.
            _compat.set_cudnn_benchmark(True)


def _jittered(tensors: Sequence[Tensor], size: float, generator: torch.Generator) -> list[Tensor]:
    with torch.no_grad():
        return [
            t * torch.empty_like(t).normal_(1, size, generator=generator) if t.is_floating_point() else t
            for t in tensors
        ]


class _Check:
    def __init__(self, plan: Plan, inputs: Sequence[Tensor], ours: Evaluate) -> None:
        self._plan, self._inputs, self._ours = plan, inputs, ours
        self.recapture_seconds = 0.0

    def make_room(self) -> None:
        """Beside the graphs' memory, or what we keep for backward passes, the author's code would raise the peak."""
        if self._plan.method.is_chain:
            for reference in learned.awaiting_backward.valuerefs():
                visit = reference()
                if visit is not None:
                    visit.free_memory()
            self.recapture_seconds += slots.seconds_to_recapture(self._plan.device)
            slots.make_all_room(self._plan.device)

    def _generator(self, seed: int) -> torch.Generator:
        return torch.Generator(self._plan.device).manual_seed(seed)

    def _samples(self, evaluate: Evaluate, path: Path, attempt: int, trial: _Trial | None = None) -> Samples:
        plan, inputs, generator = self._plan, list(self._inputs), self._generator(attempt)
        if attempt:
            inputs[: plan.count] = _jittered(inputs[: plan.count], _JITTER, generator)
        if trial:
            inputs = _jittered(inputs, _ROUNDING, self._generator(trial.seed))
        cotangents = evaluation.made_up_cotangents(plan, inputs, path, generator)
        gain = trial.gain if trial and path else 1
        if gain != 1:
            cotangents[-1] *= gain
        averages = plan.copy_averages(inputs)
        try:
            results = evaluate(inputs, path, cotangents, Draws(plan.device, generator))
            for index, gradient in enumerate(results):  # One at a time, to need no memory for them all.
                results[index] = gradient if gradient is None or gain == 1 else gradient / gain
            return comparison.sampled([*results, *(inputs[i] for i in plan.averages)], with_strides=not path)
        finally:
            plan.restore_averages(inputs, averages)

    def _wanted(self, paths: Sequence[Path], attempt: int, trial: _Trial | None = None) -> list[Samples]:
        self.make_room()
        is_exact = trial is not None and trial.ignores_autocast
        theirs = functools.partial(oracle.evaluate, self._plan, is_exact=is_exact)
        try:
            with _without_cudnn_trials():
                wanted = [self._samples(theirs, path, attempt, trial) for path in paths]
        except Exception as error:
            raise _Inconclusive(type(error).__name__) from None
        if not all(map(comparison.are_finite, wanted)):
            raise _Inconclusive("its results are not finite")
        self.make_room()
        return wanted

    def _beyond_rounding(self, ours: Samples, theirs: Samples, path: Path, attempt: int) -> str | None:
        tolerance = _GRADIENT_TOLERANCE if path else _RESULT_TOLERANCE
        difference = comparison.difference(ours, theirs, tolerance)
        trials = [_Trial(number * _ATTEMPTS + attempt, gain) for number, gain in enumerate(_TRIAL_GAINS, 1)]
        if self._plan.autocast:  # Small weights underflow there, which rounding them a little more does not show.
            trials.insert(0, trials[0]._replace(ignores_autocast=True))
        for trial in trials:
            if difference is None:
                break
            try:
                (rounded,) = self._wanted([path], attempt, trial)
            except _Inconclusive:
                if trial.gain == 1:  # A larger gradient may overflow, which shows nothing.
                    raise
            else:
                difference = comparison.difference(ours, theirs, tolerance, rounded)
        return difference

    def difference(self, paths: Sequence[Path], is_ours_first: bool) -> str | None:
        for attempt in range(_ATTEMPTS):
            wanted = None if is_ours_first else self._wanted(paths, attempt)
            got = [self._samples(self._ours, path, attempt) for path in paths]
            found = {}
            for path, ours, theirs in zip(paths, got, wanted or self._wanted(paths, attempt)):
                difference = self._beyond_rounding(ours, theirs, path, attempt)
                if difference:
                    found[path] = difference
            if not found:
                return None
            paths = list(found)
        first = paths[0]
        return f"{found[first]} for {_ORDERS[len(first)]}"


def _can_afford_repeat(device: torch.device) -> bool:
    """It frees the graphs, and beside most other threads they could not be captured again."""
    seconds = slots.seconds_to_recapture(device)
    return seconds < learned.budget.seconds and (not seconds or threads.can_be_held())


def allow(
    plan: Plan,
    inputs: Sequence[Tensor],
    route: Route,
    paths: tuple[Path, ...],
    ours: Evaluate,
    *,
    is_ours_first: bool = True,
) -> bool:
    """Whether the call may take this route for these paths. It is checked first if that is due.

    Ours normally runs first, so that it is the graph in use that is checked, and so that cuDNN tries its kernels for
    the convolutions that both sides share. A graph that does not exist yet is captured last, and then stays.
    """
    schedule = plan.similar.schedules[route, paths]
    learned.budget.count_call()
    is_due, is_repeat = schedule.count_call(), schedule.has_passed
    if (is_repeat and not is_due) or not CHECKS.is_on():
        return True
    if not is_due or not _compat.may_synchronize():
        return is_repeat
    if is_repeat and not _can_afford_repeat(plan.device):
        schedule.postpone()
        return True

    check, start = _Check(plan, inputs, ours), time.monotonic()
    try:
        if route is not Route.GRAPH:
            check.make_room()
        difference = check.difference(paths, is_ours_first)
    except _Inconclusive as reason:
        log.note(plan.function, f"could not be checked: {reason}")
        schedule.note_inconclusive()
        return is_repeat
    finally:
        if is_repeat:
            learned.budget.seconds -= time.monotonic() - start + check.recapture_seconds
    if difference:
        distrust(plan, f"its {route.value} gave {difference}")
        return False
    log.note(plan.function, f"has a {route.value} that agrees with it")
    schedule.note_pass()
    return True


def after_failure(plan: Plan, error: Exception) -> str | None:
    """For an error in our code, before the call runs again as written. Returns the words for `distrust`, which is due
    if the author's code then succeeds, or None for a shortage of memory."""
    if not _compat.is_out_of_memory(error):
        return f"fusedops' own code raised {error!r:.200}"
    log.note(plan.function, "ran out of memory, and runs again as written")
    slots.free_all()
    plan.pause()
    return None
