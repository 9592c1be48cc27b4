"""Folders of tools that are made once and kept."""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import Callable, Iterator

from fusedops._settings import CACHE
from fusedops.toolchain.commands import step
from fusedops.toolchain.errors import BuildError


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusedops"
    return Path(CACHE.text() or default).absolute()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system drops the lock with its process, so it is never stale. Windows builds one line at a time."""
    with path.open("w") as file:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def cached(name: str, recipe: object, make: Callable[[Path], None], title: str = "") -> Path:
    """Return the folder that `make` fills, named after its recipe. An interrupted attempt is started again."""
    folder = cache_root() / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:10]}"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BuildError(f"cannot create {folder.parent}: {error.strerror}.", "set FUSEDOPS_CACHE.") from None
    with locked(folder.with_name(folder.name + ".lock")):
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            with step(title or f"Setting up {name} in {folder}"):
                make(folder)
            (folder / ".complete").touch()
    return folder
