"""Everything but the values in its tensors that a call of a known network depends on."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fusedops.networks.recognition import form_of, is_observed

_NUMBERS = (bool, int, float, str, type(None))
_CONTAINERS = (nn.Module, nn.ModuleList, nn.Sequential)
# What torch keeps in every module. The hooks, tensors and children among these are looked at by name.
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}


def _of_setting(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(map(_of_setting, value))
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    if isinstance(value, _NUMBERS):
        return value
    return value.tobytes() if type(value).__module__ == "numpy" else None  # No known method reads any other kind.


def _add_module(module: nn.Module, known: dict[type, bool], parts: list[Any]) -> bool:
    kind, state = type(module), vars(module)
    if kind not in known:
        known[kind] = kind in _CONTAINERS or form_of(kind.forward) is not None
    parts.append(kind)
    for name in state.keys() - _BOOKKEEPING:
        if name[0] != "_":
            value = state[name]
            parts += name, value if type(value) in _NUMBERS else _of_setting(value)
    for group in (state["_parameters"], state["_buffers"]):
        for tensor in group.values():
            parts += (None,) if tensor is None else (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
    for child in state["_modules"].values():
        if child is not None and (is_observed(child) or not _add_module(child, known, parts)):
            return False
    return known[kind]


def _add_argument(value: Any, parts: list[Any]) -> bool:
    if type(value) is dict:
        return _add_argument(list(value.items()), parts)
    if type(value) in (list, tuple):
        parts.append(len(value))
        return all(_add_argument(item, parts) for item in value)
    if isinstance(value, Tensor):
        parts += value.shape, value.dtype
        return value.numel() != 1  # Python may read such a tensor as a number.
    parts.append((value,))
    return isinstance(value, _NUMBERS)


def _switches() -> tuple[Any, ...]:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    if hasattr(cudnn, "conv"):  # Reading the older switches raises once a program has set these.
        precision = cudnn.conv.fp32_precision, matmul.fp32_precision
    else:
        precision = cudnn.allow_tf32, matmul.allow_tf32
    exactly = cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
    return (*precision, *exactly, cudnn.enabled, cudnn.benchmark, torch.get_default_dtype())


def of_call(network: nn.Module, given: Any, tensors: list[Tensor]) -> tuple[Any, ...] | None:
    """None if a graph could not repeat the call: the network may change itself, or runs code that we do not know."""
    parts: list[Any] = [_switches()]
    if network.training or any(tensor.device != tensors[0].device for tensor in tensors):
        return None
    return tuple(parts) if _add_argument(given, parts) and _add_module(network, {}, parts) else None
