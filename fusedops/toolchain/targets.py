"""One cell of the release matrix: a line on a platform."""

from __future__ import annotations

import platform
import sys
from typing import NamedTuple, Sequence

from fusedops.toolchain import architectures, toolkit
from fusedops.toolchain.errors import BuildError
from fusedops.toolchain.lines import LINES, Line

PURE = "pure"
WINDOWS = "windows-x64"  # Its wheels are made from those of linux-x86_64.


class Target(NamedTuple):
    line: Line
    platform: str  # "linux-x86_64"

    @property
    def is_linux(self) -> bool:
        return self.platform.startswith("linux")

    @property
    def processor(self) -> str:
        return self.platform.partition("-")[2]

    @property
    def glibc(self) -> str:
        return self.line.glibc[self.processor]

    @property
    def platform_tag(self) -> str:
        return f"manylinux_{self.glibc.replace('.', '_')}_{self.processor}" if self.is_linux else "win_amd64"


def all_targets() -> list[Target]:
    return [Target(line, name) for line in LINES.values() for name in line.platforms]


def native_platform(in_container: bool = False) -> str:
    processor = {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine())
    return f"{'linux' if in_container else sys.platform}-{processor}".replace("win32-x86_64", "windows-x64")


def line_for(gpus: Sequence[str], cuda: str | None, platform: str) -> Line:
    """cu121 where it will do. `cuda` is the latest release that the driver supports, if there is a driver."""
    usual = LINES["cu121"]
    newest = float(architectures.parse(usual.architectures).machine_code[-1])
    if platform not in usual.platforms or any(float(gpu.rstrip("af")) > newest for gpu in gpus):
        return LINES["cu128"]
    return LINES["cu118"] if cuda and float(cuda) < usual.release[0] else usual


def native_target(line: Line, in_container: bool = False) -> Target:
    name = native_platform(in_container)
    if name == WINDOWS:
        raise BuildError("the kernels are not compiled on Windows.", toolkit.FOR_WINDOWS)
    if name not in line.platforms:
        raise BuildError(
            f"{line.name} is built on {', '.join(line.platforms)}, and this machine is {name}.",
            f"choose another line, or `{PURE}` for the wheel without kernels.",
        )
    return Target(line, name)
