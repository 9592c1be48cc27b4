"""What the wrapper knows beside its arguments: the toolchain, and the build that it is part of."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import NamedTuple

from fusedops.builder.events import WORK
from fusedops.toolchain.architectures import Architectures

TOOLCHAIN_FILE, BUILD_FILE = "toolchain.json", "build.json"


class Toolchain(NamedTuple):
    home: str  # See home.py.
    programs: dict[str, str]  # nvcc, g++, gcc and ccache.
    folders: list[str]  # All that they and their headers are in.
    identity: str  # The same on every machine with the same compilers, torch and fusedops.
    gpus: list[str]  # Those that nvcc has machine code for.
    cuda_major: int
    torch: str  # Its version.
    torch_folder: str
    nvidia_folders: list[str]
    standard: int  # The C++ standard that torch's headers need.
    cxx11_abi: int
    python_include: str
    python_stand_in: str | None  # Headers to use in place of those.
    conda_prefix: str | None


class Build(NamedTuple):
    machine_code: list[str]
    ptx: list[str]
    project: str  # Its folder.
    is_in_place: bool = True  # The sources outlast the build, so a debugger may want their paths.
    is_lean: bool = True

    @property
    def wanted(self) -> Architectures:
        return Architectures(self.machine_code, self.ptx)


def read_toolchain(home: Path) -> Toolchain:
    return Toolchain(**json.loads((home / TOOLCHAIN_FILE).read_text(encoding="utf-8")))


def read_build() -> Build | None:
    """None if a Makefile or a script has called the compiler itself."""
    if WORK not in os.environ:
        return None
    return Build(**json.loads(Path(os.environ[WORK], BUILD_FILE).read_text(encoding="utf-8")))


def is_within(path: str, *folders: str) -> bool:
    return any(f"{path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)
