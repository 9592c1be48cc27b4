"""Facts about this machine and environment. Gathering them never raises: a failure is one more fact."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from pathlib import Path
from typing import Any

from fusedops import __version__, _build_info
from fusedops.dropin import STARTUP_FOLDER, switch

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _wheel() -> dict[str, Any]:
    found = {path.name for folder in sys.path if os.path.isdir(folder) for path in Path(folder).glob("fusedops*-info")}
    names = sorted(
        {match.group(1).replace("_", "-") for match in map(re.compile(r"(fusedops(_cu\d+)?)-").match, found) if match}
    )
    try:
        info = _build_info.read()
        return {"version": __version__, "installed": names, "build": info and info._asdict()}
    except (OSError, ValueError, TypeError) as error:
        return {"version": __version__, "installed": names, "build": None, "error": describe(error)}


def _driver() -> dict[str, Any] | None:
    """Asks the driver itself, which works with any torch or none."""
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


def _torch() -> dict[str, Any]:
    try:
        import torch

        from fusedops import _compat

        return {
            "version": str(torch.__version__),
            "cuda": torch.version.cuda,
            "rocm": torch.version.hip,
            "architectures": _compat.compiled_architectures(),
            "sees_gpu": torch.cuda.is_available(),
        }
    except Exception as error:
        return {"error": describe(error), "missing": isinstance(error, ModuleNotFoundError) and error.name == "torch"}


def gather() -> dict[str, Any]:
    return {
        "python": {"version": sys.version.split()[0], "executable": sys.executable, "platform": sys.platform},
        "wheel": _wheel(),
        "driver": _driver(),
        "torch": _torch(),
        "activation": {
            "enabled_by": [str(file) for file in switch.existing()],
            "inherited": STARTUP_FOLDER in os.environ.get("PYTHONPATH", "").split(os.pathsep),
        },
    }
