"""Installs Python packages of our own into a folder, from the index that the user's pip is set up for."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import Sequence

from fusedops.toolchain.cache import cached
from fusedops.toolchain.commands import run

# The user's settings for what is installed, and where, are meant for their own packages. A variable also overrides
# pip.conf, except that pip ignores an empty one.
NEUTRAL_SETTINGS = {
    **dict.fromkeys(("PIP_USER", "PIP_REQUIRE_VIRTUALENV", "PIP_REQUIRE_VENV", "PIP_REQUIRE_HASHES"), "0"),
    **dict.fromkeys(("PIP_NO_DEPS", "PIP_NO_DEPENDENCIES", "PIP_DRY_RUN"), "0"),
    **dict.fromkeys(("PIP_PREFIX", "PIP_ROOT", "PIP_NO_BINARY", "PIP_ONLY_BINARY"), ""),
    "PIP_CONSTRAINT": os.devnull,
    "PIP_NO_BUILD_ISOLATION": "1",  # pip reads this as the value of `build_isolation`, so 1 turns isolation on.
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
}


def _with_pip(python: str) -> str | Path:
    """uv's environments have no pip, and a system's Python may have only venv."""
    check = "import importlib.util, sys; sys.exit(importlib.util.find_spec('pip') is None)"
    if subprocess.call([python, "-E", "-c", check]) == 0:
        return python
    folder = cached("pip", os.path.realpath(python), lambda folder: run(python, "-m", "venv", folder))
    return folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def install_into(folder: Path, requirements: Sequence[str], python: str) -> None:
    options = ["--target", str(folder), "--prefer-binary", "--"]
    run(_with_pip(python), "-m", "pip", "install", *options, *requirements, env=NEUTRAL_SETTINGS, show="Downloading")
