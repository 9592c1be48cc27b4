"""Gets the build a torch. It only lends `CUDAExtension`, and pip's default build of it is a download of gigabytes."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
from pathlib import Path

from fusedops._versions import parse_version

# For each Python, a release that the build has run with.
PINNED = (
    'torch==2.4.1; python_version < "3.10"',
    'torch==2.13.0; python_version >= "3.10" and python_version < "3.14"',
    'torch==2.16.0; python_version >= "3.14"',
)
_OLDEST = (2, 4)


def installed() -> Path | None:
    """The user's folder of packages, which an isolated build does not see, if it has a torch that will do."""
    prefixes = [sys.prefix, os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX"), sys.base_prefix]
    # These paths have this Python's version in them, so a torch for another Python is never taken.
    folders = [sysconfig.get_path("platlib", vars={"base": p, "platbase": p}) for p in prefixes if p]
    for folder in map(Path, [*sys.path, *folders, site.getusersitepackages()]):
        if any(parse_version(path.name.split("-")[1]) >= _OLDEST for path in folder.glob("torch-*.*-info")):
            return folder
    return None


def requirements() -> list[str]:
    return [] if installed() else list(PINNED)


def make_importable() -> None:
    """Last on the path, so that the build's own setuptools wins."""
    folder = installed()
    if folder and str(folder) not in sys.path:
        sys.path.append(str(folder))
