"""Replays a network's call as a CUDA graph, once the same call has come a few times.

A graph reads the weights where they lie, and transforms them on every replay, so edits in place need no new graph.
Anything else that a call depends on is in its signature. The graphs of a device share one pool of memory, so replays
take turns, and each result is copied out before the next.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from fusedops import _compat
from fusedops.networks import capture, log, signatures

MAX_GRAPHS = 16  # On each device.
MEMORY_SHARE = 0.1  # Of the device's memory, for all its graphs together.
MAX_BATCH = 16  # Past this the GPU is the limit, and not Python.
_FIRST_PATIENCE = 3
_MAX_SIGNATURES = 64  # That are being counted, for each network.


class _Graph(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    result: Any


class _Device:
    def __init__(self) -> None:
        self.graphs: weakref.WeakKeyDictionary[nn.Module, dict[Any, _Graph]] = weakref.WeakKeyDictionary()
        self.pool: capture.Pool | None = None
        self.last_replay = torch.cuda.Event()
        self.patience = _FIRST_PATIENCE  # The call that is captured. It doubles whenever graphs are given up.

    def count(self) -> int:
        return sum(map(len, self.graphs.values()))

    def release(self) -> None:
        if self.count():
            self.patience *= 2
        self.graphs.clear()


_lock = threading.RLock()
_devices: dict[int, _Device] = {}
# How often each signature has come. It is negative after a capture that failed.
_sightings: weakref.WeakKeyDictionary[nn.Module, dict[Any, int]] = weakref.WeakKeyDictionary()


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple, dict)):
        return [
            tensor for item in (value.values() if isinstance(value, dict) else value) for tensor in tensors_in(item)
        ]
    return [value] if isinstance(value, Tensor) else []


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(_mapped(item, change) for item in value)
    return change(value) if isinstance(value, Tensor) else value


def release() -> None:
    """Give up every graph. torch takes their memory back when it runs short."""
    if any(device.graphs for device in _devices.values()) and not _compat.is_capturing():
        with _lock:
            for device in _devices.values():
                device.release()


def _replay(device: _Device, graph: _Graph, given: list[Tensor]) -> Any:
    device.last_replay.wait()
    with torch.inference_mode(False), torch.no_grad():
        for own, tensor in zip(graph.inputs, given):
            own.copy_(tensor)
        graph.graph.replay()
    passed_on = {id(own): tensor for own, tensor in zip(graph.inputs, given)}
    result = _mapped(graph.result, lambda own: passed_on[id(own)] if id(own) in passed_on else own.clone())
    device.last_replay.record()
    return result


def _capture(device: _Device, network: nn.Module, signature: Any, run: Callable[..., Any], given: Any) -> str | None:
    """Returns why there is no graph, if there is none."""
    free, total = torch.cuda.mem_get_info()
    if free < 2 * MEMORY_SHARE * total:
        return "GPU memory is short"
    if device.count() >= MAX_GRAPHS:
        device.release()
    if device.pool is None or not device.count():  # torch ends a pool with its last graph.
        device.pool = capture.Pool()

    def body() -> tuple[list[Tensor], Any]:
        arguments, options = own = _mapped(given, torch.empty_like)
        return tensors_in(own), run(*arguments, **options)

    try:
        graph, (inputs, result) = device.pool.record(body)
    except RuntimeError as error:
        failure = f"capturing it failed ({str(error).splitlines()[0]})"
    else:
        if device.pool.size <= MEMORY_SHARE * total:
            device.graphs.setdefault(network, {})[signature] = _Graph(graph, inputs, result)
            return None
        failure = f"it would keep more than {MEMORY_SHARE:.0%} of the GPU's memory"
        del graph, inputs, result
    device.release()
    torch.cuda.empty_cache()
    return failure


def call(network: nn.Module, run: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`run(*arguments, **options)`, where `run` is the network's known method and no gradient is needed."""
    given, method = (arguments, options), type(network).forward
    tensors = tensors_in(given)
    if not (capture.IS_SUPPORTED and tensors[0].is_cuda) or _compat.is_capturing():
        return run(*arguments, **options)
    index = tensors[0].get_device()
    signature = signatures.of_call(network, given, tensors) if tensors[0].shape[:1] <= (MAX_BATCH,) else None
    if signature is None or index != _compat.current_device():
        log.note(method, "has no CUDA graph: it is training, has an unknown part or a hook, or has such arguments")
        return run(*arguments, **options)
    with _lock:
        device = _devices.get(index) or _devices.setdefault(index, _Device())
        graph = device.graphs.get(network, {}).get(signature)
        if graph is not None:
            return _replay(device, graph, tensors)
    result = run(*arguments, **options)  # This also lets cuDNN choose its kernels, which it cannot do in a capture.
    with _lock:
        seen = _sightings.setdefault(network, {})
        if len(seen) >= _MAX_SIGNATURES:
            seen.clear()
        count = seen.get(signature, 0)
        seen[signature] = count + (count >= 0)
        if count + 1 >= device.patience:
            failure = capture.obstacle() or _capture(device, network, signature, run, given)
            seen[signature] = -1 if failure else 0
            log.note(method, f"has no CUDA graph: {failure}" if failure else "is replayed as a CUDA graph")
    return result
