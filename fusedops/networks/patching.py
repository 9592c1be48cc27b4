"""Puts wrappers round the known methods. For each call, a wrapper chooses between a plan and the author's code.

Only classes and module globals are changed, never a network itself. So its state dict, copies and pickles hold nothing
of ours.
"""

from __future__ import annotations

import functools
import sys
import threading
from types import FunctionType
from typing import Any, MutableMapping

import torch
from torch import Tensor, nn

from fusedops._compat import is_dynamo_tracing
from fusedops.graphs import slots
from fusedops.graphs.nested import tensors_in
from fusedops.networks import (
    calls,
    catalogue,
    definitions,
    echoes,
    explaining,
    log,
    modes,
    plans,
    recognition,
    surroundings,
)
from fusedops.networks.methods import Method
from fusedops.networks.plans import Plan
from fusedops.networks.state import learned, scope
from fusedops.networks.steps import AsWritten
from fusedops.ops.routes import needs_gradient

_DECLINES_BEFORE_RESTING, _DECLINES_OF_A_NETWORK = 64, 8
_CALLS_FOR_EACH_LOOK = 61  # A prime, so that every layer gets its turn.
_PLAIN_TYPES = {Tensor, nn.Parameter}
_LEAST_FOR_A_BARE_CONVOLUTION = 1 << 26  # Elements, of its input and of the author's weights for each image.


class _Thread(threading.local):
    is_distrusting = False  # It is within a call that has failed a check, whose layers must not be fused either.


_thread = _Thread()


def _rests(declines: MutableMapping[Any, int], key: object, least: int) -> bool:
    """Whether this call goes unexamined, in which case it is counted."""
    count = declines.get(key, 0)
    if count < least or count % _CALLS_FOR_EACH_LOOK == 0:
        return False
    declines[key] = count + 1
    return True


class _Entry:
    """A known method or function that the program calls."""

    def __init__(self, function: FunctionType, method: Method) -> None:
        self._function, self._method = function, method
        self._bare: FunctionType = definitions.unwrapped(function)  # Without the author's decorator.
        self._is_method = "." in method.name
        self._announced: set[bool] = set()  # Whether it was accelerated then.

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        # Dynamo may have skipped `wrapper` and be tracing this function.
        if is_dynamo_tracing() or _thread.is_distrusting:
            return self._function(*arguments, **options)
        if not self._is_method and modes.outer() is not None:
            return plans.step_or_function(self._function, arguments, options)
        if not self._is_in_scope(arguments, options):
            return self._function(*arguments, **options)
        # Examining each call of a layer that is never accelerated would slow its network by a few percent.
        if _rests(learned.declines, (self, torch.is_grad_enabled()), _DECLINES_BEFORE_RESTING):
            return self._function(*arguments, **options)
        switch = recognition.switched_off(self._method.is_for_training)
        obstacle = switch or self._obstacle(arguments, options)
        if obstacle:
            self._note(arguments, AsWritten(obstacle), is_switched_off=bool(switch))
            result = self._function(*arguments, **options)
        elif self._method.pool and _rests(learned.unknown_networks, arguments[0], _DECLINES_OF_A_NETWORK):
            result = self._as_written(arguments, options)  # So would walking a network for the same unknown layer.
        elif self._method.entry is not None:
            result = self._method.entry(self._function, self._accelerated, *arguments, **options)
        else:
            result = self._accelerated(*arguments, **options)
        if self._method.is_chain and not switch:
            self._announce(arguments[0])
        return result

    def _note(self, arguments: tuple[Any, ...], outcome: Plan | AsWritten, is_switched_off: bool = False) -> None:
        if self._is_method:
            learned.outcomes[arguments[0]] = outcome
        if isinstance(outcome, Plan):
            learned.declines[self, torch.is_grad_enabled()] = 0
            if self._method.pool:
                learned.unknown_networks.pop(arguments[0], None)
            log.note(self._bare, "is accelerated")
            return
        if not is_switched_off and (self._method.is_fork or not self._method.pool):
            learned.declines[self, torch.is_grad_enabled()] += 1
        if self._method.pool and outcome.culprit is not None:
            learned.unknown_networks[arguments[0]] = learned.unknown_networks.get(arguments[0], 0) + 1
        log.note(self._bare, f"runs as written: {outcome.reason}")

    def _announce(self, network: nn.Module) -> None:
        """Again if a first call, such as one on the CPU, turns out not to be typical."""
        is_accelerated = isinstance(learned.outcomes.get(network), Plan)
        if is_accelerated not in self._announced and True not in self._announced:
            self._announced.add(is_accelerated)
            explaining.announce(network)

    def _is_in_scope(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
        """A method belongs to its module, and a function to any parameter among its arguments."""
        if not self._is_method:
            return scope.is_everything or any(id(given) in scope.included for given in (*arguments, *options.values()))
        if not (arguments and isinstance(arguments[0], nn.Module)):
            return False
        return scope.is_everything or id(arguments[0]) in scope.included

    def _obstacle(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> str | None:
        tensors = tensors_in((arguments, options))
        if not tensors or not _PLAIN_TYPES.issuperset(map(type, tensors)):
            return "its inputs are not plain tensors"
        if not (self._method.is_chain or self._method.finish) and needs_gradient(tensors):
            return plans.NOT_A_WHOLE_NETWORK
        if self._method.is_bare_convolution and self._elements(arguments, tensors) < _LEAST_FOR_A_BARE_CONVOLUTION:
            return "it is one small convolution, and fusing it would not pay"
        return self._in_surroundings(tensors, needs_grad=False)

    def _elements(self, arguments: tuple[Any, ...], tensors: list[Tensor]) -> int:
        x, *others = tensors + (tensors_in(arguments[0]._parameters) if self._is_method else [])
        return x.numel() + x.shape[:1].numel() * max(map(Tensor.numel, others), default=0)

    def _in_surroundings(self, tensors: list[Tensor], needs_grad: bool) -> str | None:
        return surroundings.obstacle(tensors, needs_grad, self._method.follows_autocast)

    def _planned(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if self._bare in learned.distrusted:
            return AsWritten("it has failed a check")
        module, others = (arguments[0], arguments[1:]) if self._is_method else (None, arguments)
        found = plans.for_call(self._bare, module, (others, options))
        if isinstance(found, AsWritten):
            return found
        plan, inputs = found
        if plan.needs_grad:
            obstacle = recognition.switched_off(is_training=True) or self._in_surroundings(inputs[:1], needs_grad=True)
            if obstacle:
                return AsWritten(obstacle)
        with surroundings.on_device(plan.device):
            result = calls.run(plan, inputs)
        if not isinstance(result, AsWritten):
            self._note(arguments, AsWritten(plan.obstacle) if plan.obstacle else plan)
        return echoes.put_back(result, inputs) if self._method.is_fork else result

    def _accelerated(self, *arguments: Any, **options: Any) -> Any:
        result = self._planned(arguments, options)
        if not isinstance(result, AsWritten):
            return result
        self._note(arguments, result)
        return self._as_written(arguments, options)

    def _as_written(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if self._method.is_chain:
            slots.make_room(tensors_in((arguments, options))[0].device)
        _thread.is_distrusting = self._bare in learned.distrusted
        try:
            return self._function(*arguments, **options)
        finally:
            _thread.is_distrusting = False


def _wrap(owner: object, name: str) -> None:
    """For a class's method or a module's function, whose name is in a table."""
    function = vars(owner)[name]
    bare = definitions.unwrapped(function)
    if type(bare) is not FunctionType:
        return
    _, _, method, reason, _ = definitions.identity_of(bare)
    if method is None:
        log.note(bare, f"runs as written: {reason}")
        if bare.__qualname__ in catalogue.load().chains:
            explaining.announce_first_call(owner)
        return
    if method.on_discovery and scope.is_everything:
        method.on_discovery()
    if definitions.is_ours(function) or not method.is_entry:
        return
    entry = _Entry(function, method)

    def wrapper(*arguments: Any, **options: Any) -> Any:
        return (function if is_dynamo_tracing() else entry)(*arguments, **options)

    if hasattr(wrapper.__code__, "replace"):  # torch.compile limits its recompilations for each code object.
        wrapper.__code__ = wrapper.__code__.replace(co_name=method.label)
    vars(functools.update_wrapper(wrapper, function))["_fusedops_entry"] = wrapper
    setattr(owner, name, wrapper)


def adopt(kind: type) -> None:
    """Wrap the class's own `forward`, and the functions of its file, if they are entries of a table."""
    module = sys.modules.get(kind.__module__)
    names = getattr(module, "__dict__", {})
    if "forward" in recognition.candidates(kind, names):
        _wrap(kind, "forward")
    for name in catalogue.load().entry_functions & names.keys():
        _wrap(module, name)


def include(network: nn.Module) -> None:
    for kind in {base for module in network.modules() for base in type(module).__mro__}:
        adopt(kind)
    scope.included.update({id(part): part for part in (*network.modules(), *network.parameters())})
