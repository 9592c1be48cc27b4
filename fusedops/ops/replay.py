"""Repeats a call without repeating its Python.

Checking arguments and filling in a launch takes longer than a small kernel runs, and gives the same answer whenever
shapes, strides, dtypes, devices and numbers are the same. So the first such call is recorded, and for later ones
the binding only allocates and launches.
"""

from __future__ import annotations

import functools
import operator
import threading
from typing import Any, Callable, TypeVar, cast

import torch
from torch import Tensor

from fusedops import _native
from fusedops._compat import is_dynamo_tracing, is_watched

Function = TypeVar("Function", bound=Callable[..., Any])

_MAX_PLANS = 4096


# For each function, by signature: a plan as csrc/binding/replay.h describes it.
_plans: list[dict[bytes, Any]] = []


def forget() -> None:
    for plans in _plans:
        plans.clear()


def _keep(plans: dict[bytes, Any], signature: bytes, plan: object) -> None:
    if len(plans) >= _MAX_PLANS:
        plans.clear()
    plans[signature] = plan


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
        return operator.methodcaller("new_empty", *shape or [()])
    return lambda _: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _make_plan(
    arguments: tuple[Any, ...], launcher: str, fields: tuple[Any, ...], returned: Any
) -> tuple[object, ...] | None:
    results = returned if isinstance(returned, tuple) else (returned,)
    fresh = [value for value in results if isinstance(value, Tensor)]
    fresh += [value for value in fields if hasattr(value, "is_workspace")]
    tensors = [value for value in (*arguments, *fresh) if isinstance(value, Tensor)]
    numbers = {tensor.data_ptr(): number for number, tensor in enumerate(tensors) if tensor.numel()}
    used = [value.data_ptr() for value in fields if isinstance(value, Tensor)]
    # A result that stands twice in the launch is also read by it, so Python must have filled it first.
    if any(used.count(tensor.data_ptr()) != 1 for tensor in fresh) or not set(used) <= numbers.keys():
        return None
    x, pattern = arguments[0], tuple(... if isinstance(value, Tensor) else value for value in results)
    recording = _native.record(launcher, x, [numbers[v.data_ptr()] if isinstance(v, Tensor) else v for v in fields])
    return recording, tuple(_allocator(x, tensor) for tensor in fresh), pattern if isinstance(returned, tuple) else None


def _record(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, tuple[object, ...] | None]:
    """Make the call. Returns its results and its plan."""
    thread, launches = threading.get_ident(), []

    def listen(launcher: str, fields: tuple[Any, ...]) -> None:
        if threading.get_ident() == thread:
            launches.append((launcher, fields))  # Keeps the tensors, so that no address is used twice.

    _native.listeners.append(listen)
    try:
        returned = function(*arguments)
    finally:
        _native.listeners.remove(listen)
    return returned, _make_plan(arguments, *launches[0], returned) if len(launches) == 1 else None


def _has_number_in_tensor(arguments: tuple[Any, ...], tensors: int) -> bool:
    """Such as a gain given as a tensor. A signature does not hold its value."""
    return any(isinstance(value, Tensor) for value in arguments[tensors:])


def replayed(tensors: int) -> Callable[[Function], Function]:
    """For a function of `tensors` tensors and then numbers, that returns a new tensor or a tuple with new tensors.

    It must not read its tensors' values, or write into a result other than by launching. A call is repeated only if it
    made one launch, on nothing but its arguments, results and workspace: so never one that had to copy something.
    """
    return functools.partial(_replayed, tensors)


def _replayed(tensors: int, function: Function) -> Function:
    plans: dict[bytes, tuple[object, ...] | None] = {}
    _plans.append(plans)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if is_dynamo_tracing() or _native.listeners or is_watched():
            return function(*arguments)
        answer = _native.repeat(plans, arguments, _native.current_device, _native.raw_stream)
        if type(answer) is not bytes:
            return function(*arguments) if answer is None else answer
        if _has_number_in_tensor(arguments, tensors):
            return function(*arguments)
        returned, plan = _record(function, arguments)
        _keep(plans, answer, plan)
        return returned

    return cast(Function, call)


def remembered(prepare: Callable[..., tuple[Any, ...]], tensors: int) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """For a function that checks its arguments, and returns the first `tensors` of them followed by numbers."""
    numbers: dict[bytes, tuple[Any, ...]] = {}
    _plans.append(numbers)

    def call(given: tuple[Any, ...]) -> tuple[Any, ...]:
        signature = _native.repeat({}, given, None, None)
        known = numbers.get(signature)
        if known is not None:
            return given[:tensors] + known
        prepared = prepare(*given)
        unchanged = all(map(operator.is_, given[:tensors], prepared))
        if signature is not None and unchanged and not _has_number_in_tensor(given, tensors):
            _keep(numbers, signature, prepared[tensors:])
        return prepared

    return call
