"""The one module that touches `fusedops._C`: whether a tensor can use the kernels, and launching them."""

from __future__ import annotations

import importlib
from typing import Any, Callable, NamedTuple

import torch

from fusedops import _build_info
from fusedops._compat import current_device, raw_stream

# The numbers of DType in csrc/common/types.h.
DTYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}

_CURE = "`fusedops doctor` prints the commands that build and install the right wheel."

_binary: Any = None


class _Gpu(NamedTuple):
    obstacle: str | None  # Why the kernels cannot run on it, with the cure.
    architecture: int = 0  # What the code that runs on it was written for: 80 for sm_80.
    processors: int = 0  # Its multiprocessors, by which launchers choose their tiles.


_gpus: dict[int, _Gpu] = {}
# While fusedops/ops/replay.py records calls, it is told of each launch.
listeners: list[Callable[[str, tuple[Any, ...]], None]] = []


def _unknown(*_: object) -> None:
    return None


# Described in csrc/binding. They answer None until `serves` has loaded the binary.
repeat: Callable[..., Any] = _unknown
tabulate: Callable[[Any], tuple[bytes, int, bool] | None] = _unknown


def adopt(binary: Any, exchange: object = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)) -> None:
    global _binary, repeat, tabulate
    methods = [getattr(torch.Tensor, name, None) for name in ("is_neg", "untyped_storage")]
    binary.describe_torch(torch.Tensor, torch.nn.Parameter, (*DTYPES, torch.uint8), *methods, exchange)
    _binary, repeat, tabulate = binary, binary.repeat, binary.tabulate


def _gpu(x: torch.Tensor) -> _Gpu:
    device = x.get_device()
    if device not in _gpus:
        _gpus[device] = _examine(device)
    return _gpus[device]


def _is_on_nvidia(x: torch.Tensor) -> bool:
    return x.is_cuda and not torch.version.hip  # ROCm also calls its devices "cuda".


def serves(x: torch.Tensor) -> bool:
    """Whether the kernels run on x's device."""
    return _is_on_nvidia(x) and _gpu(x).obstacle is None


def obstacle(x: torch.Tensor) -> str | None:
    """If x is on an NVIDIA GPU that the kernels cannot run on, the cause and the cure."""
    return _gpu(x).obstacle if _is_on_nvidia(x) else None


def has_tensor_cores(x: torch.Tensor) -> bool:
    return _gpu(x).architecture >= 80


def processors(x: torch.Tensor) -> int:
    return _gpu(x).processors


def _examine(device: int) -> _Gpu:
    info = _build_info.read()
    if info is None:
        return _Gpu(f"this is the pure-Python wheel, which has no kernels. {_CURE}")
    wheel = f"fusedops-{info.line}"
    try:
        adopt(importlib.import_module("fusedops._C"))
    except ImportError as error:
        return _Gpu(f"the binary of {wheel} does not load ({error}). {_CURE}")
    with torch.cuda.device(device):
        failure, architecture = _binary.probe(device)
    if failure is None:
        return _Gpu(None, architecture, torch.cuda.get_device_properties(device).multi_processor_count)
    driver = _binary.driver_version()
    driver_cuda = f"{driver // 1000}.{driver % 1000 // 10}"
    if driver // 1000 < int(info.toolkit.split(".")[0]):
        return _Gpu(
            f"the NVIDIA driver supports CUDA {driver_cuda}, and {wheel} was built with {info.toolkit}. "
            f"Update the driver, or build a wheel for CUDA {driver // 1000}. {_CURE}"
        )
    capability = "{}.{}".format(*torch.cuda.get_device_capability(device))
    return _Gpu(
        f"GPU {device} (compute capability {capability}, driver for CUDA {driver_cuda}) cannot run {wheel}, which has "
        f"code for {', '.join(info.machine_code)}: {failure}. Build a wheel with TORCH_CUDA_ARCH_LIST={capability}. "
        f"{_CURE}"
    )


def _tell_listeners(name: str, fields: tuple[Any, ...]) -> None:
    for listener in listeners.copy():
        listener(name, fields)


def launch(name: str, x: torch.Tensor, *fields: object) -> None:
    """Queue a kernel on the current stream of x's device, which `serves` has accepted.

    `fields` fill the launcher's parameter struct in the order of csrc/binding/reader.h. A tensor is its address.
    """
    if listeners:
        _tell_listeners(name, fields)
    device = x.get_device()
    if device == current_device():
        failure = getattr(_binary, name)(device, raw_stream(device), *fields)
    else:
        with torch.cuda.device(device):
            failure = getattr(_binary, name)(device, raw_stream(device), *fields)
    if failure is not None:
        raise RuntimeError(f"fusedops.{name} failed on {x.device} for {x.dtype} {list(x.shape)}: {failure}")


def launcher(name: str) -> Callable[..., str | None]:
    """For a step of a tape. It takes a device's number, a stream, and then the fields of `launch`."""
    function: Callable[..., str | None] = getattr(_binary, name)
    return function


def _at_launch(name: str, arguments: tuple[Any, ...]) -> None:
    _tell_listeners(name, arguments[2:])


def run_steps(x: torch.Tensor, steps: tuple[Any, ...], values: list[Any]) -> Any:
    """As csrc/binding/tapes.h describes it, on x's device. The first two values become its number and its stream."""
    device = x.get_device()
    if device != current_device():
        with torch.cuda.device(device):
            return run_steps(x, steps, values)
    values[:2] = device, raw_stream(device)
    return _binary.run_steps(steps, values, _at_launch if listeners else None)


def record(name: str, x: torch.Tensor, fields: list[object]) -> bytes:
    """What `repeat` needs to make a launch again. Each tensor among the fields is replaced by its number."""
    recording: bytes = getattr(_binary, f"record_{name}")(x.get_device(), *fields)
    return recording


def describe_call(*arguments: object) -> Any:
    return _binary.describe_call(*arguments)


def query(name: str, *fields: object) -> int:
    """Ask a launcher for a size that it needs allocated."""
    size: int = getattr(_binary, name)(*fields)
    return size
