"""apex.amp's casts: autocast everywhere (O1), the function decorators, and a model's inputs and outputs."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from typing import Any, Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fusedops import _compat

Function = Callable[..., Any]

_devices: set[str] = set()  # The device types on which O1 has turned autocast on.
_waiting: list[tuple[Callable[[Function], Function], Any, str]] = []  # Registered before O1 is on.
_replaced: list[tuple[Any, str, Any]] = []  # Each registered function's place, and its original.
_hooks: list[Any] = []  # Their handles.
_backward_passes: list[list[str]] = []  # For each one that is under way, the devices on which its caller had casts.


class _Thread(threading.local):
    has_joined = False  # autocast has been turned on for it.
    pauses = 0


_thread = _Thread()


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
def _switched(devices: list[str], is_on: bool) -> Iterator[None]:
    for device in devices:
        _compat.set_half_autocast(device, is_on)
    try:
        yield
    finally:
        for device in devices:
            _compat.set_half_autocast(device, not is_on)


@contextlib.contextmanager
def disable_casts() -> Iterator[None]:
    _thread.pauses += 1
    try:
        with _switched(_casting(), False):
            yield
    finally:
        _thread.pauses -= 1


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


def _replace(owner: Any, name: str, decorator: Callable[[Any], Any]) -> None:
    _replaced.append((owner, name, getattr(owner, name)))
    setattr(owner, name, decorator(getattr(owner, name)))


def register(decorator: Callable[[Function], Function], module: Any, name: str) -> None:
    if not hasattr(module, name):
        raise ValueError(f"{module!r} has no function named {name!r}.")
    if _devices:
        _replace(module, name, decorator)
    else:
        _waiting.append((decorator, module, name))


class _Engine:
    """apex casts in Python's calls only. autocast would also reach torch's own derivatives, and round those of ops that
    ran in float32. So it is off in a backward pass, except within the `backward` of an `autograd.Function`."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        devices = _casting()
        _backward_passes.append(devices)
        try:
            with _switched(devices, False):
                return self._engine.run_backward(*args, **kwargs)
        finally:
            _backward_passes.remove(devices)


def _with_casts(backward: Function) -> Function:
    @functools.wraps(backward)
    def call(*args: Any) -> Any:
        wanted = next(reversed(_backward_passes), [])
        with _switched([device for device in wanted if not _compat.is_autocasting_on(device)], True):
            return backward(*args)

    return call


def _join(*_: object) -> None:
    """autocast belongs to a thread, so each other one gets it when it first calls a module. An autocast block that is
    open by then, such as DataParallel's or a checkpoint's, has the last word."""
    if not (_thread.has_joined or _thread.pauses or _compat.is_dynamo_tracing() or _compat.is_in_autocast_block()):
        _thread.has_joined = True
        for device in _devices:
            _compat.set_half_autocast(device, True)


def turn_on(devices: Iterable[str]) -> None:
    """As in apex, the casts apply to all code from now on, and not only within the models."""
    was_on = bool(_devices)
    _devices.update(filter(_compat.has_half_autocast, devices))
    _thread.has_joined = True
    for device in _devices:
        _compat.set_half_autocast(device, True)
    if _devices and not was_on:
        _hooks.append(torch.nn.modules.module.register_module_forward_pre_hook(_join))
        _replace(torch.autograd.Variable, "_execution_engine", _Engine)
        for name in {"apply", "apply_boxed"}.intersection(vars(BackwardCFunction)):
            _replace(BackwardCFunction, name, _with_casts)
        # autocast refuses this loss even for float32 arguments, which apex accepts.
        register(float_function, torch.nn.functional, "binary_cross_entropy")
        register(float_function, Tensor, "cpu")
        while _waiting:
            register(*_waiting.pop())


def turn_off() -> None:
    while _devices:
        _compat.set_half_autocast(_devices.pop(), False)
    while _replaced:
        setattr(*_replaced.pop())
    while _hooks:
        _hooks.pop().remove()


def forget_cast_weights(*_: object) -> None:
    """A forward pre-hook, for a torch whose autocast cannot be kept from caching them."""
    torch.clear_autocast_cache()
