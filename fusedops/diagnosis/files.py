"""Reads and parses the Python files of a checkout."""

from __future__ import annotations

import ast
import os
import warnings
from pathlib import Path
from typing import Callable, Iterator, NamedTuple

MOST_BYTES = 2_000_000  # A syntax tree takes some hundred times the memory of its text.
_NOT_OWN_CODE = ("site-packages", "dist-packages", "node_modules", "__pycache__")


class Source(NamedTuple):
    file: Path
    text: str
    tree: ast.AST


def _python_files(root: Path, skip: Callable[[Path, str], None]) -> Iterator[Path]:
    """Each file and folder is visited once. Links are followed last, so that a thing is listed under its own name."""
    seen, waiting = set(), [root]
    links: list[Path] = []
    while waiting or links:
        path = waiting.pop() if waiting else links.pop(0)
        if os.path.realpath(path) in seen:
            continue
        seen.add(os.path.realpath(path))
        try:
            if not path.is_dir():
                yield path
                continue
            with os.scandir(path) as scan:
                entries = [entry for entry in scan if entry.name.endswith(".py") or os.path.isdir(entry)]
        except OSError as error:
            skip(path, str(error.strerror))
            continue
        for entry in sorted(entries, key=lambda entry: (os.path.isdir(entry), entry.name), reverse=True):
            if not entry.name.startswith(".") and entry.name not in _NOT_OWN_CODE:
                (links if entry.is_symlink() else waiting).append(path / entry.name)


def _read(file: Path) -> Source:
    size = file.stat().st_size
    if not file.is_file():
        raise ValueError("not a regular file")
    if size > MOST_BYTES:
        raise ValueError(f"it has {size:,} bytes, and the limit is {MOST_BYTES:,}")
    content = file.read_bytes()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Old escape sequences are not our business.
        tree = ast.parse(content)
    return Source(file, b"\n".join(content.splitlines()).decode(errors="replace"), tree)


def sources(root: Path, skip: Callable[[Path, str], None]) -> Iterator[Source]:
    """`skip` is told of each file or folder that cannot be read, and why."""
    for file in _python_files(root, skip):
        try:
            yield _read(file)
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
            skip(file, getattr(error, "strerror", None) or str(error) or type(error).__name__)
