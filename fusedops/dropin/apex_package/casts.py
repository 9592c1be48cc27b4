"""apex.amp's casts: autocast for a whole thread (O1), the function decorators, and a model's inputs and outputs."""

from __future__ import annotations

import contextlib
import copy
import functools
from typing import Any, Callable, Iterable, Iterator

import torch
from torch import Tensor

from fusedops import _compat

Function = Callable[..., Any]

_devices: set[str] = set()  # The device types on which O1 has turned autocast on.
_waiting: list[tuple[Callable[[Function], Function], Any, str]] = []  # Registered before O1 is on.
_replaced: list[tuple[Any, str, Function]] = []  # Each registered function's place, and its original.


def convert(value: Any, dtype: torch.dtype, devices: Iterable[str] | None = None) -> Any:
    """Cast the floating-point tensors in nested containers, on any device or on those given."""
    if isinstance(value, Tensor):
        wanted = value.is_floating_point() and (devices is None or value.device.type in devices)
        return value.to(dtype) if wanted else value
    if isinstance(value, dict):
        copied = copy.copy(value)  # It keeps its class, such as transformers' ModelOutput, which has no `update`.
        for key, item in value.items():
            copied[key] = convert(item, dtype, devices)
        return copied
    if isinstance(value, (list, tuple)):
        converted = [convert(item, dtype, devices) for item in value]
        return getattr(type(value), "_make", type(value))(converted)
    # apex's convention for a batch class of the program's own.
    is_batch = devices is None and hasattr(value, "to") and not isinstance(value, (torch.nn.Module, type))
    return value.to(dtype) if is_batch else value


class CastingForward:
    """Takes the place of a model's `forward`. Unlike a closure, it follows the model through deepcopy and pickle."""

    def __init__(self, forward: Function, inputs: torch.dtype | None, outputs: torch.dtype) -> None:
        self.__wrapped__, self._inputs, self._outputs = forward, inputs, outputs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._inputs is not None:
            args, kwargs = convert((args, kwargs), self._inputs)
        return convert(self.__wrapped__(*args, **kwargs), self._outputs)


def _casting() -> list[str]:
    return [device for device in _devices if _compat.is_autocasting_on(device)]


@contextlib.contextmanager
def disable_casts() -> Iterator[None]:
    paused = _casting()
    for device in paused:
        _compat.set_half_autocast(device, False)
    try:
        yield
    finally:
        for device in paused:
            _compat.set_half_autocast(device, True)


def _widest(arguments: Iterable[Any]) -> torch.dtype:
    items = (item for value in arguments for item in (value if isinstance(value, (list, tuple)) else [value]))
    dtypes = [item.dtype for item in items if isinstance(item, Tensor) and item.is_floating_point()]
    return functools.reduce(torch.promote_types, dtypes, torch.float16)


def _in_dtype(function: Function, dtype: torch.dtype | None) -> Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        devices = _casting()
        if not devices:
            return function(*args, **kwargs)
        args, kwargs = convert((args, kwargs), dtype or _widest([*args, *kwargs.values()]), devices)
        with disable_casts() if dtype is torch.float32 else contextlib.nullcontext():
            return function(*args, **kwargs)

    return call


def half_function(fn: Function) -> Function:
    return _in_dtype(fn, torch.float16)


def float_function(fn: Function) -> Function:
    return _in_dtype(fn, torch.float32)


def promote_function(fn: Function) -> Function:
    return _in_dtype(fn, None)


def register(decorator: Callable[[Function], Function], module: Any, name: str) -> None:
    if not hasattr(module, name):
        raise ValueError(f"{module!r} has no function named {name!r}.")
    if _devices:
        _replaced.append((module, name, getattr(module, name)))
        setattr(module, name, decorator(getattr(module, name)))
    else:
        _waiting.append((decorator, module, name))


def turn_on(devices: Iterable[str]) -> None:
    """As in apex, the casts apply to all code from now on, and not only within the models."""
    was_on = bool(_devices)
    _devices.update(filter(_compat.has_half_autocast, devices))
    for device in _devices:
        _compat.set_half_autocast(device, True)
    if _devices and not was_on:
        # autocast refuses this loss even for float32 arguments, which apex accepts.
        register(float_function, torch.nn.functional, "binary_cross_entropy")
        while _waiting:
            register(*_waiting.pop())


def turn_off() -> None:
    while _devices:
        _compat.set_half_autocast(_devices.pop(), False)
    while _replaced:
        setattr(*_replaced.pop())


def forget_cast_weights(*_: object) -> None:
    """A forward pre-hook, for a torch whose autocast cannot be kept from caching them."""
    torch.clear_autocast_cache()
