"""Repeats a call without repeating its Python.

Checking arguments and filling in a launch takes longer than a small kernel runs, and gives the same answer whenever
shapes, strides, dtypes, devices and numbers are the same. So the first such call is recorded, and later ones only
allocate and launch.
"""

from __future__ import annotations

import functools
import operator
import threading
from typing import Any, Callable, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from fusedops import _native
from fusedops._compat import has_dispatch_mode, has_tangents, is_dynamo_tracing, is_jit_tracing

Function = TypeVar("Function", bound=Callable[..., Any])

_MAX_PLANS = 4096


class _Plan(NamedTuple):
    """`fields` and `results` pick from (*arguments, *what `allocators` return, *constants)."""

    launcher: str
    allocators: list[Callable[[Tensor], Tensor]]
    constants: list[object]
    fields: Callable[[tuple[object, ...]], Any]
    results: Callable[[tuple[object, ...]], Any]


# By function and signature. None stands for a call that cannot be repeated.
_plans: dict[tuple[object, bytes | None], _Plan | None] = {}


def forget() -> None:
    _plans.clear()


def workspace(x: Tensor, size: int) -> Tensor:
    """Bytes for a launch to work in. The mark tells them from a copy that Python has filled."""
    tensor = x.new_empty(size, dtype=torch.uint8)
    vars(tensor)["is_workspace"] = True
    return tensor


def _allocator(x: Tensor, like: Tensor) -> Callable[[Tensor], Tensor]:
    """The quickest way to make another `like`, given the first argument."""
    shape, strides, dtype, device = tuple(like.shape), like.stride(), like.dtype, like.device
    if (shape, strides, dtype) == (x.shape, x.stride(), x.dtype):
        return torch.empty_like
    if dtype is x.dtype and strides == tuple(torch.Size(shape[axis + 1 :]).numel() for axis in range(len(shape))):
        return operator.methodcaller("new_empty", shape)
    return lambda _: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _make_plan(arguments: tuple[Any, ...], launcher: str, fields: tuple[Any, ...], returned: Any) -> _Plan | None:
    results = returned if isinstance(returned, tuple) else (returned,)
    fresh = [value for value in results if isinstance(value, Tensor)]
    fresh += [value for value in fields if hasattr(value, "is_workspace")]
    tensors = [(at, value) for at, value in enumerate((*arguments, *fresh)) if isinstance(value, Tensor)]
    places = {tensor.data_ptr(): at for at, tensor in tensors if tensor.numel()}
    used = {value.data_ptr() for value in fields if isinstance(value, Tensor)}
    if not {tensor.data_ptr() for tensor in fresh} <= used <= places.keys():
        return None
    constants: list[object] = []

    def place(value: object) -> int:
        if isinstance(value, Tensor):
            return places[value.data_ptr()]
        constants.append(value)
        return len(arguments) + len(fresh) + len(constants) - 1

    pickers = [operator.itemgetter(*map(place, values)) for values in (fields, results)]
    return _Plan(launcher, [_allocator(arguments[0], tensor) for tensor in fresh], constants, *pickers)


def _record(function: Callable[..., Any], key: tuple[object, bytes | None], arguments: tuple[Any, ...]) -> Any:
    thread, launches = threading.get_ident(), []

    def listen(launcher: str, fields: tuple[Any, ...]) -> None:
        if threading.get_ident() == thread:
            launches.append((launcher, fields))  # Keeps the tensors, so that no address is used twice.

    _native.listeners.append(listen)
    try:
        returned = function(*arguments)
    finally:
        _native.listeners.remove(listen)
    if len(_plans) >= _MAX_PLANS:
        forget()
    _plans[key] = _make_plan(arguments, *launches[0], returned) if len(launches) == 1 else None
    return returned


def replayed(function: Function) -> Function:
    """For a function whose first argument is a tensor, and that returns a new tensor or a tuple of two or more values.

    It must not read its tensors' values, or write into a result other than by launching. A call is repeated only if it
    made one launch, on nothing but its arguments, results and workspace: so never one that had to copy something.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        if is_dynamo_tracing() or named or is_jit_tracing() or has_dispatch_mode() or has_tangents():
            return function(*arguments, **named)
        key = (function, _native.signature(arguments))
        plan = _plans.get(key)
        if plan is None:
            return function(*arguments) if key[1] is None or key in _plans else _record(function, key, arguments)
        launcher, allocators, constants, fields, results = plan
        x = arguments[0]
        fresh = [allocators[0](x)] if len(allocators) == 1 else [allocate(x) for allocate in allocators]
        values = (*arguments, *fresh, *constants)
        _native.launch(launcher, x, *fields(values))
        return results(values)

    return cast(Function, call)
