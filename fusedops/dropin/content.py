"""Whether a folder, a Python file, a program or a checkpoint is of a family that we know, whatever it is called."""

from __future__ import annotations

import itertools
import os
import re
from pathlib import Path
from typing import BinaryIO, Iterator

from fusedops._settings import TRUST
from fusedops.dropin import sources

# These bound the work in a process that has nothing to do with us. A folder may hold a data set.
_MOST_ENTRIES = 500
_MOST_FILES = 100
_MOST_BYTES = 1 << 20

# What the known networks, and the wrappers of their ops, define.
_DEFINITIONS = re.compile(
    rb"(?:^|[\r\n])(?:class (?:ModulatedConv2d|FusedLeakyReLU|NCSNpp)"
    rb"|def (?:modulated_conv2d|bias_act|upfirdn2d|no_weight_gradients|persistent_class))\("
)
_IMPORT = re.compile(rb"(?:^|[\r\n])[ \t]*(?:from +(\.*)([\w.]*) +)?import +\(?\s*([\w., ]+)")
_GENERATOR_KEY = b"to_rgb1.conv.modulation.weight"  # In the state dict of rosinality's generator.


def _holds_sources(folder: Path) -> bool:
    for extension in sources.EXTENSIONS:
        files = [folder / name for name in extension.sources]
        if os.path.isfile(files[0]) and (
            sources.differences(extension, files) == [] or extension.name in TRUST.words()
        ):
            return True
    return False


def has_known_sources(folder: Path) -> bool:
    """Whether the sources of an extension that we serve lie in this folder or in one directly below it."""
    try:
        with os.scandir(folder) as entries:
            children = [Path(entry.path) for entry in itertools.islice(entries, _MOST_ENTRIES) if entry.is_dir()]
    except OSError:
        return False
    return any(map(_holds_sources, [folder, *children]))


def _start_of(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(_MOST_BYTES)
    except OSError:
        return b""


def is_known_file(file: Path) -> bool:
    return _DEFINITIONS.search(_start_of(file)) is not None


def _imported_files(file: Path, code: bytes, roots: list[Path]) -> Iterator[Path]:
    for dots, package, names in _IMPORT.findall(code):
        for name in re.findall(rb"(?:^|,) *([\w.]+)", names):
            parts = [part for part in (package + b"." + name).decode().split(".") if part]
            for root in [file.parent.joinpath(*[".."] * (len(dots) - 1))] if dots else roots:
                for count in range(1, len(parts) + 1):
                    stem = os.path.normpath(root.joinpath(*parts[:count]))
                    yield from map(Path, filter(os.path.isfile, [stem + ".py", os.path.join(stem, "__init__.py")]))


def program_files(script: str | Path) -> Iterator[tuple[Path, bytes]]:
    """The script and the files of its own that it goes on to import, with their code. Nothing is run."""
    roots, files = [Path(script).parent, Path.cwd()], [Path(script)]
    for file in itertools.islice(files, _MOST_FILES):
        code = _start_of(file)
        yield file, code
        files += [found for found in dict.fromkeys(_imported_files(file, code, roots)) if found not in files]


def is_known_program(script: Path) -> bool:
    return any(
        _DEFINITIONS.search(code) or (file != script and _holds_sources(file.parent))
        for file, code in program_files(script)
    )


def is_known_checkpoint(stream: BinaryIO) -> bool:
    """Both of torch's formats begin with the uncompressed pickle, which has the keys."""
    return _GENERATOR_KEY in stream.read(_MOST_BYTES)
