"""Writes a file that other processes may be reading."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path
from typing import Iterator


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Gives a path to write to, which then takes the file's place in one step. Several processes may do so at once."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".fusedops-") as folder:
        yield Path(folder, "partial")
        Path(folder, "partial").replace(file)
