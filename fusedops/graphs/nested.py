"""Tensors within lists, tuples and dicts."""

from __future__ import annotations

from typing import Any, Callable, Iterable

from torch import Tensor

_CONTAINERS = list, tuple, dict


def tensors_in(value: Any) -> list[Tensor]:
    if not isinstance(value, _CONTAINERS):
        return [value] if isinstance(value, Tensor) else []
    tensors: list[Tensor] = []
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, _CONTAINERS):
            tensors += tensors_in(item)
        elif isinstance(item, Tensor):
            tensors.append(item)
    return tensors


def mapped(value: Any, change: Callable[[Any], Any], kind: type = Tensor) -> Any:
    """`value` with each item of this kind changed."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: mapped(item, change, kind) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)([mapped(item, change, kind) for item in value])
    return value


def refilled(value: Any, tensors: Iterable[Tensor]) -> Any:
    """`value` with these tensors in place of its own, in the order of `tensors_in`."""
    remaining = iter(tensors)
    return mapped(value, lambda _: next(remaining))


def bytes_of(value: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(value))
