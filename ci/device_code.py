"""Finds the GPU code in a native module of any platform."""

from __future__ import annotations

import re
import struct
import zipfile
from pathlib import Path

# A fat binary starts with a magic number, its version, its header's size and the size of the rest.
_HEADER = re.compile(re.escape(struct.pack("<IHH", 0xBA55ED50, 1, 16)) + b"(.{8})", re.DOTALL)


def fat_binaries(module: bytes) -> list[bytes]:
    """One for each .cu file, in the order in which they were linked."""
    found, position = [], 0
    while header := _HEADER.search(module, position):
        position = header.end() + int.from_bytes(header.group(1), "little")
        found.append(module[header.start() : position])
    return found


def of_wheel(wheel: Path) -> list[bytes]:
    with zipfile.ZipFile(wheel) as archive:
        module = next(name for name in archive.namelist() if name.startswith("fusedops/_C."))
        return fat_binaries(archive.read(module))
