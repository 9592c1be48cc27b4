"""Everything but the values in its tensors that a call of a known network depends on."""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from fusedops._compat import tf32_switches
from fusedops.networks import log
from fusedops.networks.recognition import form_of, is_observed

_NUMBERS = (bool, int, float, str, type(None))
_PLAIN = frozenset(_NUMBERS)
_CONTAINERS = tuple(kind.forward for kind in (nn.Module, nn.ModuleList, nn.Sequential))


class Signature(NamedTuple):
    key: tuple[Any, ...]
    state: list[Tensor]  # Each module's parameters and buffers, and then its children's.


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple, dict)):
        return [
            tensor for item in (value.values() if isinstance(value, dict) else value) for tensor in tensors_in(item)
        ]
    return [value] if isinstance(value, Tensor) else []


def mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: mapped(item, change) for key, item in value.items()}
    return type(value)([mapped(item, change) for item in value]) if isinstance(value, (list, tuple)) else value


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


def _add_module(module: nn.Module, known: dict[type, bool], parts: list[Any], tensors: list[Tensor]) -> bool:
    """This runs for some sixty modules before every replay, while the GPU waits."""
    kind, state = type(module), vars(module)
    if kind not in known:
        known[kind] = kind.forward in _CONTAINERS or form_of(kind.forward) is not None
    read = _settings_among(tuple(state))
    parts += kind, read, _of_setting(read(state))
    for tensor in (*state["_parameters"].values(), *state["_buffers"].values()):
        if tensor is None:
            parts.append(None)
        else:
            parts += tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            tensors.append(tensor)
    for child in state["_modules"].values():
        if child is not None and (is_observed(child) or not _add_module(child, known, parts, tensors)):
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


def of_call(network: nn.Module, given: Any, tensors: list[Tensor]) -> Signature | None:
    """None if a graph could not repeat the call."""
    parts: list[Any] = [_switches()]
    state: list[Tensor] = []
    is_on_one_device = all(tensor.device == tensors[0].device for tensor in tensors)
    if is_on_one_device and _add_argument(given, parts) and _add_module(network, {}, parts, state):
        return Signature(tuple(parts), state)
    log.note(type(network).forward, "has no CUDA graph: it has an unknown part or a hook, or has such arguments")
    return None
