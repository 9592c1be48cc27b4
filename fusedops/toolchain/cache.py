"""Folders of tools that are made once and kept."""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
from contextlib import contextmanager, nullcontext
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
    if sys.platform == "win32":
        yield
        return
    import fcntl

    while True:
        with path.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.fstat(
                file.fileno()
            ).st_nlink:  # Otherwise its last holder has removed it, and there may be a new one.
                try:
                    yield
                finally:
                    path.unlink()
                return


def folder_for(name: str, recipe: object) -> Path:
    return cache_root() / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:10]}"


def is_complete(folder: Path) -> bool:
    return (folder / ".complete").exists()


def cached(name: str, recipe: object, make: Callable[[Path], None], title: str | None = "") -> Path:
    """Return the folder that `make` fills, named after its recipe. An interrupted attempt is started again.

    With None for a title, nothing is printed.
    """
    folder = folder_for(name, recipe)
    if is_complete(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BuildError(f"cannot create {folder.parent}: {error.strerror}.", "set FUSEDOPS_CACHE.") from None
    with locked(folder.with_name(folder.name + ".lock")):
        if not is_complete(folder):
            shutil.rmtree(folder, ignore_errors=True)
            with nullcontext() if title is None else step(title or f"Setting up {name} in {folder}"):
                make(folder)
            (folder / ".complete").touch()
    return folder
