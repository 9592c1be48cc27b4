"""What a module that was built for a request to compile depends on, apart from torch and Python."""

from __future__ import annotations

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, Iterable, Mapping

from fusedops.prebuilt import Request

# Arguments of torch's loaders that are kept elsewhere in a request, or have no effect on the module.
_NOT_OPTIONS = ("name", "sources", "build_directory", "verbose", "keep_intermediates", "use_pch")
_FLAG_LISTS = ("extra_cflags", "extra_cuda_cflags")
_ARCHITECTURE = re.compile(r"--?(gencode|generate-code|arch|gpu-architecture|code|gpu-code)(=.*)?")


def options_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, since load_inline changes the lists that it is given."""
    kept = {name: value for name, value in arguments.items() if name not in _NOT_OPTIONS and value not in (None, [])}
    options: dict[str, Any] = json.loads(json.dumps(kept, default=os.fspath))
    return options


def split_architectures(words: Iterable[str]) -> tuple[list[str], list[str]]:
    """nvcc's flags that choose architectures, with their values, and the other flags."""
    chosen: list[str] = []
    others: list[str] = []
    wants_value = False
    for word in words:
        match = _ARCHITECTURE.fullmatch(word.partition(" ")[0])
        (chosen if match or wants_value else others).append(word)
        wants_value = match is not None and match.group() == word and not match.group(2)
    return chosen, others


def digest(file: Path) -> str | None:
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()
    except OSError:
        return None


def _words(request: Request, name: str) -> list[str]:
    """torch hands its flags to a shell, which splits them again."""
    return re.sub(r"(^| )-I +", r"\1-I", " ".join((request.options or {}).get(name, ()))).split()


def roots(request: Request) -> list[Path]:
    """The folders against which headers are recorded, so that a checkout can be moved."""
    named = [word[2:] for name in _FLAG_LISTS for word in _words(request, name) if word.startswith("-I")]
    folders = [*(source.parent for source in request.sources), *(request.options or {}).get("extra_include_paths", ())]
    return [Path(os.path.realpath(folder)) for folder in (*folders, *named)]


def flags(request: Request) -> dict[str, Any]:
    """Without folders, which `roots` covers, and without architectures, which the builder chooses."""
    options = {name: value for name, value in (request.options or {}).items() if name != "extra_include_paths"}
    for name in _FLAG_LISTS:
        options[name] = [word for word in split_architectures(_words(request, name))[1] if not word.startswith("-I")]
    return options


def sources(request: Request) -> list[list[str | None]]:
    return [[source.name, digest(source)] for source in request.sources]


def headers(request: Request, files: Iterable[Path]) -> list[tuple[int, str, str | None]]:
    """For each file: the number of a root, or -1 if there is none, its path from there, and its digest."""
    folders, rows = roots(request), []
    for file in sorted(set(files)):
        paths = [(number, os.path.relpath(file, folder)) for number, folder in enumerate(folders)]
        rows.append((*min(paths, key=lambda path: path[1].count(".."), default=(-1, str(file))), digest(file)))
    return rows
