"""Everything but its tensors' values and addresses that a call of a known method depends on.

This runs before every replay, while the GPU waits. So it only collects, and leaves the walk to the binding. Whether the
call can be accelerated is decided once for each signature, in plans.py.
"""

from __future__ import annotations

import operator
from types import FunctionType
from typing import Any, Dict, Hashable, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor, nn

from fusedops._compat import autocast_dtype, count_function_modes, kernel_switches, tf32_switches
from fusedops.graphs.keys import frozen
from fusedops.networks import recognition
from fusedops.networks.callees import Callees
from fusedops.networks.steps import AsWritten
from fusedops.ops import modulated_conv2d
from fusedops.ops.descriptions import describe_call

Given = Tuple[Sequence[Any], Dict[str, Any]]  # A call's arguments and options, without `self`.

_requires_grad = operator.attrgetter("requires_grad")


class Signature(NamedTuple):
    callees: Callees
    structure: tuple[Hashable, ...]  # Classes, names, shapes and torch's switches.
    numbers: tuple[Hashable, ...]  # The values of arguments and attributes.


def switches(device: torch.device) -> tuple[Hashable, ...]:
    has_tensor_cores = modulated_conv2d.has_tensor_cores(device, torch.float32)
    return (*tf32_switches(), *kernel_switches(), has_tensor_cores, torch.get_default_dtype())


def is_trained(network: nn.Module) -> bool:
    """Whether any of its tensors needs a gradient. DataParallel's replicas have no parameters, and count as trained.
    False if a layer has a hook: the network then runs as written, and the rest of the walk would only slow it."""
    found = describe_call((), network, recognition.HOOKS, frozen)  # `parameters()` would walk the modules in Python.
    return found is not None and ("_is_replica" in vars(network) or any(map(_requires_grad, found[2])))


def of_call(
    function: FunctionType, module: nn.Module | None, given: Given
) -> tuple[Signature, list[Tensor]] | AsWritten:
    """The signature and the call's inputs, which are the tensors in `given` and then the module's."""
    found = describe_call(given, module, recognition.HOOKS, frozen)
    if found is None:
        return recognition.HAS_HOOK
    layout, numbers, inputs, kinds = found
    called = recognition.recognise(function, kinds)
    if isinstance(called, AsWritten):
        return called
    for path in called.nested_settings:
        numbers += (frozen(operator.attrgetter(path)(module)),)
    requires_grad = tuple(map(_requires_grad, inputs)) if torch.is_grad_enabled() else ()
    device = inputs[0].device
    modes = switches(device), count_function_modes(), autocast_dtype(device)
    return Signature(called, (layout, requires_grad if any(requires_grad) else (), modes), numbers), inputs
