"""Facts about this machine and environment. Gathering them never raises: a failure is one more fact."""

from __future__ import annotations

import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from fusedops import __version__, _build_info
from fusedops.dropin import STARTUP_FOLDER, switch
from fusedops.prebuilt.owners import COMPANIONS
from fusedops.toolchain import driver, pythons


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


def _torch() -> dict[str, Any]:
    found: dict[str, Any] = {"companions": list(filter(importlib.util.find_spec, COMPANIONS))}
    try:
        import torch

        found["version"] = str(torch.__version__)

        from fusedops import _compat

        return {
            **found,
            "cuda": torch.version.cuda,
            "rocm": torch.version.hip,
            "architectures": _compat.compiled_architectures(),
            "sees_gpu": torch.cuda.is_available(),
        }
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == "torch"
        return {**found, "error": describe(error), "missing": is_missing}


def _nvcc() -> str | None:
    """The release of the toolkit that a source build would take."""
    homes = filter(None, [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")])
    folders = [*(os.path.join(home, "bin") for home in homes), *os.get_exec_path(), "/usr/local/cuda/bin"]
    try:
        nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
        output = (
            subprocess.run([nvcc, "--version"], capture_output=True, timeout=30, check=False).stdout if nvcc else b""
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.search(rb"release (\d+\.\d+)", output)
    return match.group(1).decode() if match else None


def _system() -> dict[str, Any]:
    """What decides which commands work here."""
    in_container = any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv", "/.singularity.d")))
    return {
        "processor": {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine()),
        "wsl": "microsoft" in platform.release().lower(),
        "container": in_container or "KUBERNETES_SERVICE_HOST" in os.environ,
        "jetson": os.path.exists("/etc/nv_tegra_release"),
        "nvcc": _nvcc(),
        "ubuntu_drivers": bool(shutil.which("ubuntu-drivers")),
        "runs_build_scripts": pythons.can_provide(),
        "hidden_gpus": "CUDA_VISIBLE_DEVICES" in os.environ,
    }


def gather() -> dict[str, Any]:
    return {
        "python": {"version": sys.version.split()[0], "executable": sys.executable, "platform": sys.platform},
        "system": _system(),
        "wheel": _wheel(),
        "driver": driver.describe(),
        "torch": _torch(),
        "activation": {
            "enabled_by": [str(file) for file in switch.existing()],
            "inherited": STARTUP_FOLDER in os.environ.get("PYTHONPATH", "").split(os.pathsep),
        },
    }
