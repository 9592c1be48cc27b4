"""Puts wrappers round the known methods. For each call, a wrapper chooses between a plan and the author's code.

Only classes and module globals are changed, never a network itself. So its state dict, copies and pickles hold nothing
of ours.
"""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any, Callable

from torch import Tensor, nn

from fusedops._compat import is_dynamo_tracing
from fusedops._settings import why_not_accelerated
from fusedops.graphs import slots
from fusedops.graphs.nested import tensors_in
from fusedops.networks import calls, checks, digests, log, modes, plans, reading, recognition, surroundings, table
from fusedops.networks.methods import AsWritten
from fusedops.ops.routes import needs_gradient

_everywhere = False


class _Thread(threading.local):
    is_distrusting = False  # It is within a call that has failed a check, whose layers must not be fused either.


_thread = _Thread()


class _Entry:
    """A known method or function that the program calls."""

    def __init__(self, function: Callable[..., Any], form: str) -> None:
        self._function, self._form, self._method = function, form, table.method_of(form)
        self._code = recognition.unwrapped(function)  # Without NVIDIA's decorator.
        self._is_method = "." in self._code.__qualname__

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        # Dynamo may have skipped `wrapper` and be tracing this function.
        if is_dynamo_tracing() or _thread.is_distrusting:
            return self._function(*arguments, **options)
        if modes.outer() is not None and not self._is_method:
            return plans.step_or_function(self._function, arguments, options)
        if not self._is_included(arguments, options):
            return self._function(*arguments, **options)
        obstacle = self._obstacle(arguments, options)
        if obstacle:
            log.note(self._code, f"runs as written: {obstacle}")
            return self._function(*arguments, **options)
        if self._method.entry is not None:
            return self._method.entry(self._function, self._accelerated, *arguments, **options)
        return self._accelerated(*arguments, **options)

    def _is_included(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
        """A method belongs to its module, and a convolution's function to its weight."""
        if not self._is_method:
            owner = arguments[1] if len(arguments) > 1 else options.get("weight", options.get("w"))
        elif arguments and isinstance(arguments[0], nn.Module):
            owner = arguments[0]
        else:
            return False
        return _everywhere or id(owner) in recognition.included

    def _obstacle(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> str | None:
        reason = modes.training_obstacle() if digests.is_for_training(self._form) else why_not_accelerated()
        if reason:
            return reason
        tensors = tensors_in((arguments, options))
        if not tensors or any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors):
            return "its inputs are not plain tensors"
        if not (self._method.is_chain or self._method.finish) and needs_gradient(tensors):
            return plans.NOT_A_WHOLE_NETWORK
        return surroundings.obstacle(tensors, needs_grad=False)

    def _planned(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if self._code in checks.distrusted:
            return AsWritten("it has failed a check")
        module, others = (arguments[0], arguments[1:]) if self._is_method else (None, arguments)
        found = plans.for_call(self._code, module, (others, options))
        if isinstance(found, str):
            return AsWritten(found)
        plan, inputs = found
        obstacle = plan.needs_grad and (modes.training_obstacle() or surroundings.obstacle(inputs[:1], needs_grad=True))
        return AsWritten(obstacle) if obstacle else calls.run(plan, inputs)

    def _accelerated(self, *arguments: Any, **options: Any) -> Any:
        result = self._planned(arguments, options)
        if not isinstance(result, AsWritten):
            log.note(self._code, "is accelerated")
            return result
        log.note(self._code, f"runs as written: {result}")
        if self._method.is_chain:
            slots.make_room(tensors_in((arguments, options))[0].device)
        _thread.is_distrusting = self._code in checks.distrusted
        try:
            return self._function(*arguments, **options)
        finally:
            _thread.is_distrusting = False


def _wrapped(function: Any) -> Any:
    form = recognition.form_of(function)
    if function in recognition.originals or form is None or not table.method_of(form).is_entry:
        return function
    entry = _Entry(function, form)

    def wrapper(*arguments: Any, **options: Any) -> Any:
        return (function if is_dynamo_tracing() else entry)(*arguments, **options)

    if hasattr(wrapper.__code__, "replace"):  # torch.compile limits its recompilations for each code object.
        wrapper.__code__ = wrapper.__code__.replace(co_name=form)
    recognition.originals[wrapper] = function
    return functools.wraps(function)(wrapper)


def adopt(kind: type) -> None:
    """Wrap the class's own `forward`, and the `modulated_conv2d` of its file, if they are known. Under the drop-in,
    rosinality's generator also has its data read ahead."""
    if callable(vars(kind).get("forward")) and f"{kind.__name__}.forward" in digests.NAMES:
        kind.forward = _wrapped(vars(kind)["forward"])  # type: ignore[attr-defined]
        if _everywhere and recognition.form_of(vars(kind)["forward"]) == "rosinality.generator":
            reading.start()
    names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    if callable(names.get("modulated_conv2d")):
        names["modulated_conv2d"] = _wrapped(names["modulated_conv2d"])


def include(network: nn.Module) -> None:
    for kind in {base for module in network.modules() for base in type(module).__mro__}:
        adopt(kind)
    recognition.include(network)


def include_all() -> None:
    global _everywhere
    _everywhere = True
