"""What the program may have switched on round a call, or round its backward pass, that wants the author's own ops."""

from __future__ import annotations

import contextlib
from typing import ContextManager, Sequence

import torch
from torch import Tensor

from fusedops import _compat
from fusedops.ops.routes import TO_KERNEL, route

_HARMLESS_MODES = {"DeviceContext"}


def on_device(device: torch.device) -> ContextManager[object]:
    """Graphs and their streams belong to the current device, which a program with several GPUs may never set."""
    is_elsewhere = device.type == "cuda" and device.index != _compat.current_device()
    return torch.cuda.device(device) if is_elsewhere else contextlib.nullcontext()


def obstacle(tensors: Sequence[Tensor], needs_grad: bool, follows_autocast: bool) -> str | None:
    taken = route(tensors)
    if taken is not TO_KERNEL:
        return taken.reason
    if _compat.is_autocasting() and not (follows_autocast and _compat.CAN_SET_AUTOCAST):
        return "autocast is on"
    if _compat.count_function_modes() and {type(mode).__name__ for mode in _compat.function_modes()} - _HARMLESS_MODES:
        return "a function mode is watching"
    if not needs_grad:
        return None
    if _compat.has_saved_tensor_hooks():
        return "it is within a checkpoint, or another hook on saved tensors"
    if torch.is_anomaly_enabled():
        return "autograd's anomaly detection is on"
    if not _compat.may_synchronize():
        return "the program is capturing a CUDA graph, or forbids waiting for the GPU"
    return None
