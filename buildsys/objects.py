"""A cache of compiled objects, so that a build compiles only the files that an edit has reached."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from pathlib import Path
from typing import Any, Callable

VARIABLE = "FUSEDOPS_OBJECTS"
_COMPILER_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


def digest(source: Path, include_root: Path, settings: object) -> str:
    """Covers the source, every header of ours that it reaches, and the compiler's settings."""
    files, hashed = [source], hashlib.sha256(repr([settings, *map(os.environ.get, _COMPILER_VARIABLES)]).encode())
    for file in files:
        content = file.read_bytes()
        hashed.update(hashlib.sha256(content).digest())
        headers = [include_root / name.decode() for name in re.findall(rb'^#include "(.+)"', content, re.MULTILINE)]
        files += [header for header in headers if header not in files]
    return hashed.hexdigest()[:20]


def caching(compile_all: Callable[..., list[str]], include_root: Path, settings: object) -> Callable[..., list[str]]:
    """Wrap a setuptools compiler's `compile`. Unless FUSEDOPS_OBJECTS names a folder, it stays as it is."""
    if not os.environ.get(VARIABLE):
        return compile_all
    folder = Path(os.environ[VARIABLE])

    def compile_missing(sources: list[str], **options: Any) -> list[str]:
        folder.mkdir(parents=True, exist_ok=True)
        cached = {
            name: folder / f"{Path(name).stem}-{digest(Path(name), include_root, settings)}.o" for name in sources
        }
        missing = [name for name in sources if not cached[name].exists()]
        for name, made in zip(missing, compile_all(missing, **options) if missing else ()):
            partial = cached[name].with_suffix(f".{os.getpid()}")  # Another build may be reading the folder.
            shutil.copyfile(made, partial)
            partial.replace(cached[name])
        return [str(path) for path in cached.values()]

    return compile_missing
