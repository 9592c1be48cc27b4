"""Says what is done with a network: by its latest calls, or by its code if it has had none."""

from __future__ import annotations

import collections
import contextlib
from types import FunctionType
from typing import Any, Iterator, NamedTuple

from torch import nn

from fusedops import _log
from fusedops._compat import is_dynamo_tracing
from fusedops._settings import QUIET
from fusedops.networks import catalogue, definitions, log, recognition
from fusedops.networks.plans import Plan
from fusedops.networks.state import learned, scope
from fusedops.networks.steps import AsWritten

_NOT_IN_SCOPE = AsWritten("the drop-in is not active, and the network has not been given to fusedops.accelerate")


class _Line(NamedTuple):
    depth: int
    text: str
    is_accelerated: bool


def _place(function: object) -> str:
    if not isinstance(function, FunctionType):
        return ""
    return f" ({function.__code__.co_filename}:{function.__code__.co_firstlineno})"


def _expected(module: nn.Module, function: FunctionType) -> AsWritten | None:
    modules = list(module.modules())
    found = recognition.recognise(function, list(map(type, modules)))
    if isinstance(found, AsWritten):
        return found
    if not (scope.is_everything or id(module) in scope.included):
        return _NOT_IN_SCOPE
    switch = recognition.switched_off(is_training=False)
    if switch:
        return AsWritten(switch)
    return recognition.HAS_HOOK if recognition.are_observed(modules[1:]) else None


def _described(plan: Plan) -> str:
    if plan.is_replayed:
        return "is replayed as a CUDA graph" if plan.declined else "is fused, and replayed as a CUDA graph"
    text = "is fused, and repeated from a tape" if plan.tape else "is fused"
    return f"{text}. It has no CUDA graph: {plan.why_no_graph}" if plan.method.pool else text


def _lines(module: nn.Module, depth: int) -> Iterator[_Line]:
    function, name = definitions.unwrapped(type(module).forward), type(module).__name__
    if isinstance(function, FunctionType) and function.__qualname__ in catalogue.load().entries:
        outcome = learned.outcomes.get(module) or _expected(module, function)
        if isinstance(outcome, Plan):
            yield _Line(depth, f"{name} {_described(outcome)}", outcome.is_replayed or outcome.has_fused_step)
            for part, reason in outcome.declined.items():
                yield _Line(depth + 1, f"{part.__qualname__} runs as written: {reason}", False)
            return
        if outcome is None:
            yield _Line(depth, f"{name} is known, and has not been called", True)
            return
        # Otherwise it only has the name of another family's class.
        if "forward" in recognition.candidates(_owner(module), function.__globals__):
            yield _Line(depth, f"{name} runs as written: {outcome.reason}{_place(outcome.culprit)}", False)
            depth += 1
    for child in module.children():
        yield from _lines(child, depth)


def _owner(module: nn.Module) -> type:
    return next(base for base in type(module).__mro__ if "forward" in vars(base))


def _verdict(lines: list[_Line]) -> str:
    accelerated = [line.is_accelerated for line in lines]
    if not any(accelerated):
        return "is not accelerated at all"
    return "is wholly accelerated" if all(accelerated) else "is partly accelerated"


def explanation(network: nn.Module) -> str:
    lines = list(_lines(network, 1))
    texts = [
        f"{'  ' * line.depth}{line.text}.{f' So do {count - 1} more.' * (count > 1)}"
        for line, count in collections.Counter(lines).items()
    ]
    heading = f"{type(network).__name__} {_verdict(lines)}."
    return "\n".join([heading, *(texts or ["  None of its layers is of a family that fusedops knows."])])


def announce(network: nn.Module) -> None:
    """After a network's first call."""
    if not QUIET.is_on():
        lines = list(_lines(network, 1))
        why = next(
            (f": {line.text}. fusedops.explain(network) says more" for line in lines if not line.is_accelerated), ""
        )
        name = log.name_of(definitions.unwrapped(type(network).forward)).replace(".forward", "")
        _log.say(f"{name} {_verdict(lines)}{why}.")


def announce_first_call(kind: Any) -> None:
    """For a network whose `forward` is unknown. That is left alone, since TorchScript would read a wrapper."""

    def call(network: nn.Module, *arguments: Any, **options: Any) -> Any:
        result = super(kind, network).__call__(*arguments, **options)
        if not is_dynamo_tracing():
            with contextlib.suppress(AttributeError):  # Another thread may have been first.
                del kind.__call__
            announce(network)
        return result

    if "__call__" not in vars(kind):
        kind.__call__ = call
