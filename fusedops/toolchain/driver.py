"""Asks NVIDIA's driver what it is and which GPUs it has. That needs no torch, and works where nvidia-smi is too old."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


def describe() -> dict[str, Any] | None:
    """None if there is no driver. This initialises CUDA, so a child that is forked later cannot use it."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None

    def number(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        getattr(library, function)(ctypes.byref(value), *arguments)
        return value.value

    version, status, gpus = number("cuDriverGetVersion"), library.cuInit(0), []
    for device in (number("cuDeviceGet", index) for index in range(0 if status else number("cuDeviceGetCount"))):
        name = ctypes.create_string_buffer(256)
        library.cuDeviceGetName(name, len(name), device)
        major, minor = (number("cuDeviceGetAttribute", key, device) for key in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR))
        gpus.append({"name": name.value.decode(errors="replace"), "capability": f"{major}.{minor}"})
    return {"cuda": f"{version // 1000}.{version % 1000 // 10}", "status": status, "gpus": gpus}
