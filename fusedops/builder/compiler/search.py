"""The folders in which headers are looked for.

Ours come before any that the user's environment names, and before any other CUDA or torch. Those, and the system's, are
searched last of all. So they supply libraries such as zlib, and replace nothing.
"""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shlex
from pathlib import Path
from typing import Iterable, List, Tuple

from fusedops.builder import cures
from fusedops.builder.compiler import arguments
from fusedops.builder.compiler.context import Build, Toolchain, is_within
from fusedops.toolchain import cache

Folders = List[Tuple[str, str]]  # Each with its flag.

HEADERS = Path(__file__).parents[1] / "headers"
LIST_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_FLAG_VARIABLES = ("CFLAGS", "CXXFLAGS", "CPPFLAGS", "CUDAFLAGS", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_SYSTEM = ("/usr/local/include", f"/usr/include/{platform.machine()}-linux-gnu", "/usr/include")
_OF_CUDA = re.compile(
    r"(cu(da|blas|fft|rand|solver|sparse|pti|file|Complex)\w*|n(pp|vrtc|vjpeg|vJitLink)\w*|(driver|vector|device)_\w+)"
    r"\.h(pp)?|crt|cub|thrust|cuda|nv|cccl"
)
_OF_TORCH = re.compile("ATen|c10|torch|caffe2|THC?")


def _is_toolkit(folder: str) -> bool:
    return any(os.path.isfile(f"{folder}/{name}") for name in ("cuda_runtime.h", "cuda_runtime_api.h"))


def _is_torch(folder: str) -> bool:
    return any(os.path.isfile(f"{folder}/{name}") for name in ("ATen/ATen.h", "torch/torch.h", "torch/extension.h"))


def _named_by_flags() -> list[str]:
    folders = []
    for name in _FLAG_VARIABLES:
        with contextlib.suppress(ValueError):  # Its quotes do not match, and whoever uses it will say so.
            folders += [folder for _, folder in arguments.parse(shlex.split(os.environ.get(name, ""))).folders]
    return folders


def _without_libc(folder: str, toolchain: Toolchain) -> str:
    """A folder of links. Beside our older C library's headers, a single one of the system's breaks the build."""
    if not any(os.path.exists(f"{folder}/{name}") for name in ("features.h", "sys/types.h")):
        return folder

    def make(view: Path) -> None:
        view.mkdir()
        sysroot = next(Path(toolchain.programs["gcc"]).parents[1].glob("*/sysroot/usr/include"))
        for name in set(os.listdir(folder)) - {*os.listdir(sysroot), "c++", "threads.h"}:
            (view / name).symlink_to(Path(folder, name))

    return str(cache.cached("headers", (folder, sorted(os.listdir(folder))), make, title=None))


def is_of_the_system(file: str) -> bool:
    """Or of a library that we have fetched. A build's own folder is in the cache too."""
    root = os.path.realpath(cache.cache_root())
    return is_within(file, "/usr/include", "/usr/local/include") or (
        is_within(file, root) and not is_within(file, f"{root}/work")
    )


def torch_folders(toolchain: Toolchain) -> list[str]:
    return [f"{toolchain.torch_folder}/include", f"{toolchain.torch_folder}/include/torch/csrc/api/include"]


def ours(toolchain: Toolchain) -> list[str]:
    """The folders of the toolchain, torch and Python."""
    python = [toolchain.python_include, *filter(None, [toolchain.python_stand_in])]
    return [
        *toolchain.folders,
        toolchain.home,
        toolchain.torch_folder,
        *toolchain.nvidia_folders,
        *python,
        str(HEADERS),
    ]


def _beside_setup_py(given: Folders, build: Build) -> Folders:
    """setup.py means a relative include folder from its own place, and torch runs ninja in another."""
    meant = [(flag, os.path.join(build.project, folder)) for flag, folder in given]
    missed = [
        (flag, folder)
        for (flag, folder), (_, written) in zip(meant, given)
        if os.path.isdir(folder) and os.path.realpath(folder) != os.path.realpath(written)
    ]
    return missed if missed and cures.use("relative-includes") else []


def folders(given: Folders, toolchain: Toolchain, build: Build) -> Folders:
    """As real paths, each of which exists."""
    from_flags = set(map(os.path.realpath, _named_by_flags()))
    first: Folders = [("-I", toolchain.python_stand_in)] if toolchain.python_stand_in else []
    last = []
    for flag, written in [*given, *_beside_setup_py(given, build)]:
        folder = os.path.realpath(written)
        if is_within(folder, *ours(toolchain)) or (is_within(folder, build.project) and folder not in from_flags):
            first.append((flag, folder))
        elif _is_torch(folder):
            first += [(flag, own) for own in torch_folders(toolchain)]
        elif os.path.isfile(f"{folder}/Python.h"):  # CMake may have found the system's.
            first.append((flag, toolchain.python_stand_in or toolchain.python_include))
        elif flag == "-idirafter" or folder in from_flags or folder in _SYSTEM or _is_toolkit(folder):
            last.append(folder)
        else:
            first.append((flag, folder))
    stand_ins = [str(HEADERS / name) for name in ("lerp", "nvtx", "thc") if cures.is_on(name)]
    first += [("-isystem", folder) for folder in (f"{toolchain.home}/cuda/include", str(HEADERS), *stand_ins)]
    last += [folder for name in LIST_VARIABLES for folder in os.environ.get(name, "").split(os.pathsep) if folder]
    last += [f"{toolchain.conda_prefix}/include"] if toolchain.conda_prefix else []
    existing = [os.path.realpath(folder) for folder in (*last, *_SYSTEM) if os.path.isdir(folder)]
    found = [*first, *(("-idirafter", _without_libc(folder, toolchain)) for folder in dict.fromkeys(existing))]
    return [(flag, folder) for flag, folder in dict.fromkeys(found) if os.path.isdir(folder)]


def of_another_toolkit(files: Iterable[str], build: Build) -> str | None:
    """The first of these headers, none of which is ours, that belongs to a CUDA toolkit or to a torch."""
    for file in (file for file in files if not is_within(file, build.project)):
        parts = Path(file).parts
        for depth in range(1, len(parts)):
            folder, name = os.path.join(*parts[:depth]), parts[depth]
            if (_OF_CUDA.fullmatch(name) and _is_toolkit(folder)) or (_OF_TORCH.fullmatch(name) and _is_torch(folder)):
                return file
    return None
