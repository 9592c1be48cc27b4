"""Everything but the values in its tensors that a call of a known network depends on."""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable

import torch
from torch import Tensor, nn

from fusedops._compat import tf32_switches
from fusedops.networks.recognition import form_of, is_observed

_NUMBERS = (bool, int, float, str, type(None))
_PLAIN = frozenset(_NUMBERS)
_CONTAINERS = (nn.Module, nn.ModuleList, nn.Sequential)


def _of_setting(value: Any) -> Any:
    if isinstance(value, _NUMBERS):
        return value
    if isinstance(value, (list, tuple)):
        return tuple([item if type(item) in _PLAIN else _of_setting(item) for item in value])
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    return value.tobytes() if type(value).__module__ == "numpy" else None  # No known method reads any other kind.


@functools.lru_cache(maxsize=256)
def _settings_among(names: tuple[str, ...]) -> Callable[[Any], tuple[Any, ...]]:
    return operator.itemgetter("training", *(name for name in names if name[0] != "_"))


def _add_module(module: nn.Module, known: dict[type, bool], parts: list[Any]) -> bool:
    """This runs for some sixty modules before every replay, while the GPU waits."""
    kind, state = type(module), vars(module)
    if state["training"]:
        return False
    if kind not in known:
        known[kind] = kind in _CONTAINERS or form_of(kind.forward) is not None
    read = _settings_among(tuple(state))
    parts += kind, read, _of_setting(read(state))
    for tensor in (*state["_parameters"].values(), *state["_buffers"].values()):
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
    cudnn = torch.backends.cudnn
    exactly = cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
    return (*tf32_switches(), *exactly, cudnn.enabled, cudnn.benchmark, torch.get_default_dtype())


def of_call(network: nn.Module, given: Any, tensors: list[Tensor]) -> tuple[Any, ...] | None:
    """None if a graph could not repeat the call: the network may change itself, or runs code that we do not know."""
    parts: list[Any] = [_switches()]
    if any(tensor.device != tensors[0].device for tensor in tensors):
        return None
    return tuple(parts) if _add_argument(given, parts) and _add_module(network, {}, parts) else None
