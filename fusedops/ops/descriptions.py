"""Describes a call's arguments and its network, through the walk of csrc/binding/calls.h."""

from __future__ import annotations

from typing import Any, Callable, Hashable

from torch import Tensor, nn

from fusedops import _native


def _described(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.layout


def describe_call(
    given: object, module: nn.Module | None, hooks: tuple[str, ...], frozen: Callable[[Any], Hashable]
) -> tuple[tuple[Hashable, ...], tuple[Hashable, ...], list[Tensor], list[type[nn.Module]]] | None:
    """For a device that the kernels serve."""
    return _native.describe_call(given, module, hooks, frozen, _described)  # type: ignore[no-any-return]
