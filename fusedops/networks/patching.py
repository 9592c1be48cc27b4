"""Puts wrappers round the known methods. For each call, a wrapper chooses the fused step or the author's code.

Only classes and module globals are changed, never a network itself. So its state dict, copies and pickles hold nothing
of ours.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from fusedops._compat import is_autocasting, is_dynamo_tracing
from fusedops._settings import LOG, why_not_accelerated
from fusedops.networks import (
    augmentation,
    dense,
    digests,
    discriminators,
    flow,
    graphs,
    log,
    modes,
    reading,
    recognition,
    rosinality,
    stylegan2,
    stylegan3,
    training_graphs,
)
from fusedops.networks.flow import AsWritten
from fusedops.networks.graphs import Role
from fusedops.networks.signatures import tensors_in
from fusedops.ops.routes import Way, needs_gradient, route
from fusedops.ops.training.convolution import Rules

_STEPS: dict[str, flow.Step] = {
    **dense.STEPS,
    **stylegan2.STEPS,
    **stylegan3.STEPS,
    **rosinality.STEPS,
    **discriminators.STEPS,
}
# Methods that run as written, on a flow.Chain or on `self`, and may be replayed as a CUDA graph.
_CHAINS = ("stylegan2.synthesis", "stylegan3.synthesis", "rosinality.generator")
_MAPPINGS = ("stylegan2.mapping", "stylegan3.mapping")
_DISCRIMINATOR = "discriminator.network"  # It runs on a flow.Chain too.
_AUGMENTATION = "training.augmentation"
_WRAPPED = (*_STEPS, *_CHAINS, *_MAPPINGS, _DISCRIMINATOR, _AUGMENTATION)

_everywhere = False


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


def _obstacle(function: Any, form: str, tensors: list[Tensor], learns: bool) -> str | None:
    if not tensors or any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors):
        return "its inputs are not plain tensors"
    if (learns or digests.is_for_training(form)) and modes.training_obstacle():
        return f"{'a gradient is needed' if learns else 'it is for training'}, and {modes.training_obstacle()}"
    way, reason, _ = route(tensors[:1])
    if way is not Way.KERNEL:
        return reason
    if is_autocasting():
        return "autocast is on"
    return None if recognition.form_of(function) else "a function that it calls is unknown"


def _role(form: str, network: nn.Module) -> Role:
    if form in _MAPPINGS:
        return Role.SMALL
    return Role.JUDGE if form == _DISCRIMINATOR and not _is_trained(network) else Role.MAIN


def _fused(function: Any, form: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if form in _STEPS:
        return flow.finish(_STEPS[form](*arguments, **options))
    if form == _AUGMENTATION:
        return augmentation.augment(function, *arguments, **options)
    owner, steps = arguments[0], discriminators.PARTS if form == _DISCRIMINATOR else _STEPS
    role = _role(form, owner)

    def run(network: nn.Module, *values: Any, **named: Any) -> Any:
        return flow.finish(function(network if form in _MAPPINGS else flow.Chain(network, steps), *values, **named))

    def replayed(*values: Any, **named: Any) -> Any:
        if not modes.current().learns:
            return graphs.call(owner, role, run, (values, named))
        # These may update a moving average, which a pass that is computed again would do twice.
        if form in _MAPPINGS or (form == "stylegan3.synthesis" and named.get("update_emas")):
            return run(owner, *values, **named)
        return training_graphs.call(owner, role, run, (values, named))

    if form == "rosinality.generator":
        return rosinality.generator(function, replayed, *arguments, **options)
    return replayed(*arguments[1:], **options)


def _attempt(function: Any, form: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if is_dynamo_tracing():  # The compiler has passed over the wrapper, and taken up this frame.
        return flow.OTHER_ARGUMENTS
    # A method belongs to its module, and a convolution's function to its weight.
    is_method = bool(arguments) and isinstance(arguments[0], nn.Module)
    owner: Any = arguments[0] if is_method else options.get("weight", options.get("w", (*arguments, None, None)[1]))
    if why_not_accelerated() or not (_everywhere or id(owner) in recognition.included):
        return flow.OTHER_ARGUMENTS
    tensors = tensors_in((arguments, options))
    learns = torch.is_grad_enabled() and (needs_gradient(tensors) or (is_method and _is_trained(owner)))
    if learns:
        graphs.make_room_for_training()
    obstacle = _obstacle(function, form, tensors, learns)
    if obstacle is not None:
        result = AsWritten(obstacle)
    elif modes.training_obstacle():
        result = _fused(function, form, arguments, options)
    else:
        is_network = form in (*_CHAINS, _DISCRIMINATOR)  # Only a whole network knows whether it is mixed-precision.
        splits = modes.may_split(owner, options, tensors[0]) if is_network else modes.current().rules.splits
        with modes.within(modes.Mode(learns, Rules(splits, modes.gradfix_in(recognition.identify(function)[1])))):
            result = _fused(function, form, arguments, options)
    if LOG.is_on():
        verdict = f"runs as written: {result}" if isinstance(result, AsWritten) else "is accelerated"
        log.note(recognition.unwrapped(function), verdict)
    return result


def _wrapped(function: Any) -> Any:
    form, _ = recognition.identify(function)
    if function in recognition.originals or form is None or form not in _WRAPPED:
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
    """Wrap the class's own `forward`, and the `modulated_conv2d` of its file, if they are known. Under the drop-in,
    rosinality's generator also has its data read ahead."""
    if callable(vars(kind).get("forward")) and f"{kind.__name__}.forward" in digests.NAMES:
        kind.forward = _wrapped(vars(kind)["forward"])  # type: ignore[attr-defined]
        if _everywhere and recognition.identify(vars(kind)["forward"])[0] == "rosinality.generator":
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
