"""Repeats a call without repeating its Python.

Checking arguments and filling in a launch takes longer than a small kernel runs, and gives the same answer whenever
shapes, strides, dtypes, devices and numbers are the same. So the first such call is recorded, and for later ones
the binding only allocates and launches.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from typing import Any, Callable, Dict, Iterator, TypeVar, cast

import torch
from torch import Tensor

from fusedops import _native
from fusedops._compat import is_dynamo_tracing, is_watched

Function = TypeVar("Function", bound=Callable[..., Any])

_MAX_PLANS = 4096


class Memo(Dict[Any, Any]):
    """What is known of one function's calls, by signature. It is emptied when full, so it never grows without bound."""

    def __init__(self) -> None:
        super().__init__()
        _memos.append(self)

    def keep(self, signature: bytes, value: object) -> None:
        if len(self) >= _MAX_PLANS:
            self.clear()
        self[signature] = value


_memos: list[Memo] = []


def forget() -> None:
    for memo in _memos:
        memo.clear()


@contextlib.contextmanager
def at_each_launch(callback: Callable[[], None]) -> Iterator[None]:
    """Of any thread, unless the launch is repeated without its Python."""

    def listener(*_: object) -> None:
        callback()

    _native.listeners.append(listener)
    try:
        yield
    finally:
        _native.listeners.remove(listener)


def signature(arguments: tuple[Any, ...]) -> bytes | None:
    """The shapes, strides, dtypes, devices and numbers of a call. None unless all are plain tensors or numbers."""
    found: bytes | None = _native.repeat({}, arguments, None, None)
    return found


def workspace(x: Tensor, size: int) -> Tensor:
    """Scratch memory for a launch."""
    return as_workspace(x.new_empty(size, dtype=torch.uint8))


def as_workspace(tensor: Tensor) -> Tensor:
    """Tells the recorder that a replay may allocate it afresh, even if the call does not return it, since nothing was
    written to it before the launch."""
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
    known = set(map(id, (*arguments, *results)))  # One call's workspace may be a later call's argument.
    fresh += [value for value in fields if hasattr(value, "is_workspace") and id(value) not in known]
    tensors = [value for value in (*arguments, *fresh) if isinstance(value, Tensor)]
    numbers = {tensor.data_ptr(): number for number, tensor in enumerate(tensors) if tensor.numel()}
    used = [value.data_ptr() for value in fields if isinstance(value, Tensor)]
    # A result that stands twice in the launch is also read by it, so Python must have filled it first.
    if any(used.count(tensor.data_ptr()) != 1 for tensor in fresh) or not set(used) <= numbers.keys():
        return None
    x, pattern = arguments[0], tuple(... if isinstance(value, Tensor) else value for value in results)
    recording = _native.record(launcher, x, [numbers[v.data_ptr()] if isinstance(v, Tensor) else v for v in fields])
    return recording, tuple(_allocator(x, tensor) for tensor in fresh), pattern if isinstance(returned, tuple) else None


class _Recorder:
    """Collects this thread's launches. It keeps their tensors alive, so that no address is used twice."""

    def __enter__(self) -> list[tuple[str, tuple[Any, ...]]]:
        self._thread = threading.get_ident()
        self._launches: list[tuple[str, tuple[Any, ...]]] = []
        _native.listeners.append(self._listen)
        return self._launches

    def _listen(self, launcher: str, fields: tuple[Any, ...]) -> None:
        if threading.get_ident() == self._thread:
            self._launches.append((launcher, fields))

    def __exit__(self, *_: object) -> None:
        _native.listeners.remove(self._listen)


def replayed(tensors: int, prepare: Callable[..., Any] | None = None) -> Callable[[Function], Function]:
    """For a function of `tensors` tensors and then numbers, that returns a new tensor or a tuple with new tensors.

    It must not read its tensors' values, or write into a result other than by launching. A call is repeated only if it
    made one launch, on nothing but its arguments, results and workspace: so never one that had to copy something.
    If `prepare` is given, it takes the arguments, and the function takes its result.
    """
    return functools.partial(_replayed, tensors, prepare)


def _replayed(tensors: int, prepare: Callable[..., Any] | None, function: Function) -> Function:
    plans = Memo()  # Each as csrc/binding/replay.h describes it, or None for a call that cannot be repeated.

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        answer = None
        if not (is_dynamo_tracing() or _native.listeners or is_watched()):
            answer = _native.repeat(plans, arguments, _native.current_device, _native.raw_stream)
            if answer is not None and type(answer) is not bytes:
                return answer
        given = arguments if prepare is None else (prepare(*arguments),)
        # A signature does not hold the value of a number that was given as a tensor.
        if answer is None or any(isinstance(value, Tensor) for value in arguments[tensors:]):
            return function(*given)
        with _Recorder() as launches:
            returned = function(*given)
        plans.keep(answer, _make_plan(arguments, *launches[0], returned) if len(launches) == 1 else None)
        return returned

    return cast(Function, call)
