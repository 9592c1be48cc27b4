"""Gets a Python that is new enough for the build scripts, starting from one that may be as old as 3.7."""

from __future__ import annotations

import shutil
import subprocess
import sys
from pathlib import Path

from fusedops.toolchain import conda, conda_settings
from fusedops.toolchain.cache import cached
from fusedops.toolchain.commands import run

NEEDED = (3, 11)


def _on_path(oldest: tuple[int, int]) -> str | None:
    """Each is started once, because a version manager keeps programs on PATH that only print an error."""
    for program in filter(None, (shutil.which(f"python3.{minor}") for minor in range(oldest[1], 20))):
        if subprocess.run([program, "-c", "import venv"], capture_output=True, check=False).returncode == 0:
            return program
    return None


def can_provide() -> bool:
    return bool(
        sys.version_info >= conda.RATTLER_NEEDS or conda_settings.users_program() or _on_path(conda.RATTLER_NEEDS)
    )


def provide() -> str | None:
    """A Python on PATH, or else one from conda-forge."""
    found = _on_path(NEEDED)
    if found or not can_provide():
        return found
    specs = ("python={}.{}".format(*NEEDED), "pip")

    def make(prefix: Path) -> None:
        helper = sys.executable if sys.version_info >= conda.RATTLER_NEEDS else _on_path(conda.RATTLER_NEEDS)
        if helper is None:
            run(str(conda_settings.users_program()), "create", "-y", "-p", prefix, "-c", "conda-forge", *specs)
        else:
            conda.install_packages(prefix, specs, helper)

    return str(cached("python-for-scripts", specs, make) / ("python.exe" if sys.platform == "win32" else "bin/python"))
