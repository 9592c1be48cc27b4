"""Puts wrappers round the known methods. For each call, a wrapper chooses the fused step or the author's code.

Only classes and module globals are changed, never a network itself. So its state dict, copies and pickles hold nothing
of ours.
"""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from fusedops._compat import is_autocasting, is_dynamo_tracing
from fusedops.networks import dense, digests, flow, graphs, log, recognition, rosinality, stylegan2, stylegan3
from fusedops.networks.flow import AsWritten
from fusedops.ops.routes import Way, needs_gradient, route

_STEPS: dict[str, flow.Step] = {**dense.STEPS, **stylegan2.STEPS, **stylegan3.STEPS, **rosinality.STEPS}
# Methods that run as written, on a flow.Chain or on `self`, and may be replayed as a CUDA graph.
_CHAINS = ("stylegan2.synthesis", "stylegan3.synthesis", "rosinality.generator")
_MAPPINGS = ("stylegan2.mapping", "stylegan3.mapping")

_everywhere = False
# By their ids, the modules and parameters of the networks that `include` was given.
_included: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _is_trained(module: Any) -> bool:
    states = [vars(module)]
    for state in states:
        # DataParallel's replicas, and hypernetworks, keep weights as ordinary attributes.
        others = state.values() if Tensor in map(type, state.values()) else ()
        for value in (*state["_parameters"].values(), *state["_buffers"].values(), *others):
            if isinstance(value, Tensor) and value.requires_grad:
                return True
        states += [vars(child) for child in state["_modules"].values() if child is not None]
    return False


def _obstacle(function: Any, owner: Any, tensors: list[Tensor]) -> str | None:
    if not tensors or any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors):
        return "its inputs are not plain tensors"
    if torch.is_grad_enabled() and (needs_gradient(tensors) or (isinstance(owner, nn.Module) and _is_trained(owner))):
        graphs.release()  # Training needs the memory.
        return "a gradient is needed"
    way, reason, _ = route(tensors[:1])
    if way is not Way.KERNEL:
        return reason
    if is_autocasting():
        return "autocast is on"
    return None if recognition.form_of(function) else "a function that it calls is unknown"


def _attempt(function: Any, form: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if is_dynamo_tracing():  # The compiler has passed over the wrapper, and taken up this frame.
        return flow.OTHER_ARGUMENTS
    # A method belongs to its module, and a convolution's function to its weight.
    is_method = bool(arguments) and isinstance(arguments[0], nn.Module)
    owner: Any = arguments[0] if is_method else options.get("weight", options.get("w", (*arguments, None, None)[1]))
    if not (_everywhere or id(owner) in _included):
        return flow.OTHER_ARGUMENTS
    obstacle = _obstacle(function, owner, graphs.tensors_in((arguments, options)))
    if obstacle is not None:
        result = AsWritten(obstacle)
    elif form in _STEPS:
        result = flow.finish(_STEPS[form](*arguments, **options))
    else:
        stand_in = flow.Chain(owner, _STEPS) if form in _CHAINS else owner

        def run(*given: Any, **named: Any) -> Any:
            return flow.finish(function(stand_in, *given, **named))

        repeats = form != "rosinality.generator" or rosinality.repeats(*arguments[1:], **options)
        result = graphs.call(owner, run, arguments[1:], options) if repeats else run(*arguments[1:], **options)
    if log.IS_ON:
        verdict = f"runs as written: {result}" if isinstance(result, AsWritten) else "is accelerated"
        log.note(recognition.unwrapped(function), verdict)
    return result


def _wrapped(function: Any) -> Any:
    form, _ = recognition.identify(function)
    if function in recognition.originals or form is None or form not in (*_STEPS, *_CHAINS, *_MAPPINGS):
        return function
    known = form

    def wrapper(*arguments: Any, **options: Any) -> Any:
        if not is_dynamo_tracing():
            result = _attempt(function, known, arguments, options)
            if not isinstance(result, AsWritten):
                return result
        return function(*arguments, **options)

    if hasattr(wrapper.__code__, "replace"):  # torch.compile limits its recompilations for each code object.
        wrapper.__code__ = wrapper.__code__.replace(co_name=form)
    recognition.originals[wrapper] = function
    return functools.wraps(function)(wrapper)


def adopt(kind: type) -> None:
    """Wrap the class's own `forward`, and the `modulated_conv2d` of its file, if they are known."""
    if callable(vars(kind).get("forward")) and f"{kind.__name__}.forward" in digests.NAMES:
        kind.forward = _wrapped(vars(kind)["forward"])  # type: ignore[attr-defined]
    names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    if callable(names.get("modulated_conv2d")):
        names["modulated_conv2d"] = _wrapped(names["modulated_conv2d"])


def include(network: nn.Module) -> None:
    modules = list(network.modules())
    for kind in {base for module in modules for base in type(module).__mro__}:
        adopt(kind)
    _included.update({id(part): part for part in (*modules, *network.parameters())})


def include_all() -> None:
    global _everywhere
    _everywhere = True
