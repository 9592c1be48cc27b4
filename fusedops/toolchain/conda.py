"""Installs conda-forge's packages into a folder, with no conda and no root."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
from pathlib import Path
from typing import Sequence

from fusedops.toolchain.cache import cached
from fusedops.toolchain.commands import run

RATTLER_NEEDS = (3, 8)  # The oldest Python that py-rattler, which does the work, has a release for.
REQUIREMENTS = ("py-rattler<=0.30.0", "pyyaml")  # The extra `build`. pip takes the last releases for its Python.
_ATTEMPTS = 3  # A toolchain is dozens of downloads, and one dropped connection should not end a build.


def install_packages(prefix: Path, specs: Sequence[str], python: str = sys.executable) -> None:
    def make(folder: Path) -> None:
        pip: str | Path = python
        if (
            python == sys.executable and importlib.util.find_spec("pip") is None
        ):  # A system's Python may have only venv.
            run(python, "-m", "venv", folder)
            pip = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
        run(pip, "-m", "pip", "install", "--target", folder / "packages", *REQUIREMENTS, show="Downloading")

    if python == sys.executable and all(map(importlib.util.find_spec, ("rattler", "yaml"))):
        packages = os.environ.get("PYTHONPATH", "")
    else:
        packages = str(cached("rattler", (REQUIREMENTS, sys.version, python), make) / "packages")
    for retries_left in reversed(range(_ATTEMPTS)):
        try:
            run(python, Path(__file__).with_name("conda_install.py"), prefix, *specs, env={"PYTHONPATH": packages})
            return
        except SystemExit:
            if not retries_left:
                raise
            print("    trying again", flush=True)
            shutil.rmtree(prefix, ignore_errors=True)


def prefix_with(name: str, *specs: str) -> Path:
    """A cached folder that has these packages."""
    return cached(name, specs, lambda folder: install_packages(folder, specs))
