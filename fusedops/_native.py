"""The one module that touches `fusedops._C`: whether a tensor can use the kernels, and launching them."""

from __future__ import annotations

import functools
import importlib
import os
import warnings
from typing import Any, Callable

import torch

from fusedops import _build_info
from fusedops._compat import current_device, raw_stream

# The numbers of DType in csrc/common/types.h.
DTYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}

_CURE = "`fusedops doctor` prints the commands that build and install the right wheel."

_binary: Any = None
_architectures: dict[int, int] = {}  # Per device that works: what its code was written for, 80 for sm_80.
_obstacles: dict[int, str] = {}
_reported: set[str] = set()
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


def serves(x: torch.Tensor) -> bool:
    """Whether the kernels run on x's device. A CUDA device on which they cannot is reported."""
    if not x.is_cuda:
        return False
    device = x.get_device()
    if device in _architectures:
        return True
    if torch.version.hip:  # ROCm calls its devices "cuda"; the reference is its intended backend.
        return False
    obstacle = _obstacles.get(device) or find_obstacle(device)
    if obstacle is None:
        return True
    _obstacles[device] = obstacle
    _report_fallback(obstacle)
    return False


def has_tensor_cores(x: torch.Tensor) -> bool:
    """For a tensor that `serves` has accepted."""
    return _architectures[x.get_device()] >= 80


@functools.lru_cache(maxsize=None)
def _processors(device: int) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def processors(x: torch.Tensor) -> int:
    """The multiprocessors of x's GPU, by which launchers choose their tiles."""
    return _processors(x.get_device())


def _report_fallback(reason: str) -> None:
    """Say, once per reason, that a CUDA tensor is taking the plain-PyTorch path."""
    if os.environ.get("FUSEDOPS_STRICT", "0") not in ("", "0"):
        raise RuntimeError(f"fusedops cannot use its kernels, and FUSEDOPS_STRICT forbids the slow path: {reason}")
    if reason not in _reported:
        _reported.add(reason)
        warnings.warn(f"fusedops is using plain PyTorch, which is slower: {reason}", RuntimeWarning, stacklevel=4)


def find_obstacle(device: int) -> str | None:
    """Return the cause and the cure if the kernels cannot run on this GPU."""
    info = _build_info.read()
    if info is None:
        return f"this is the pure-Python wheel, which has no kernels. {_CURE}"
    wheel = f"fusedops-{info.line}"
    try:
        adopt(importlib.import_module("fusedops._C"))
    except ImportError as error:
        return f"the binary of {wheel} does not load ({error}). {_CURE}"
    with torch.cuda.device(device):
        failure, architecture = _binary.probe(device)
    if failure is None:
        _architectures[device] = architecture
        return None
    driver = _binary.driver_version()
    driver_cuda = f"{driver // 1000}.{driver % 1000 // 10}"
    if driver // 1000 < int(info.toolkit.split(".")[0]):
        return (
            f"the NVIDIA driver supports CUDA {driver_cuda}, and {wheel} was built with {info.toolkit}. "
            f"Update the driver, or build a wheel for CUDA {driver // 1000}. {_CURE}"
        )
    capability = "{}.{}".format(*torch.cuda.get_device_capability(device))
    return (
        f"GPU {device} (compute capability {capability}, driver for CUDA {driver_cuda}) cannot run {wheel}, which has "
        f"code for {', '.join(info.machine_code)}: {failure}. Build a wheel with TORCH_CUDA_ARCH_LIST={capability}. "
        f"{_CURE}"
    )


def launch(name: str, x: torch.Tensor, *fields: object) -> None:
    """Queue a kernel on the current stream of x's device, which `serves` has accepted.

    `fields` fill the launcher's parameter struct in the order of csrc/binding/reader.h. A tensor is its address.
    """
    if listeners:
        for listener in listeners.copy():
            listener(name, fields)
    device = x.get_device()
    if device == current_device():
        failure = getattr(_binary, name)(device, raw_stream(device), *fields)
    else:
        with torch.cuda.device(device):
            failure = getattr(_binary, name)(device, raw_stream(device), *fields)
    if failure is not None:
        raise RuntimeError(f"fusedops.{name} failed on {x.device} for {x.dtype} {list(x.shape)}: {failure}")


def record(name: str, x: torch.Tensor, fields: list[object]) -> bytes:
    """What `repeat` needs to make a launch again. Each tensor among the fields is replaced by its number."""
    recording: bytes = getattr(_binary, f"record_{name}")(x.get_device(), *fields)
    return recording


def query(name: str, *fields: object) -> int:
    """Ask a launcher for a size that it needs allocated."""
    size: int = getattr(_binary, name)(*fields)
    return size
