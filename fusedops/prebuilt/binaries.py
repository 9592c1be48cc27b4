"""What a compiled module for 64-bit Linux holds, read without loading it."""

from __future__ import annotations

import mmap
import os
import struct
from typing import NamedTuple, Sequence

_FAT_BINARY = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # A magic number, its version and its header's size.
_PTX, _MACHINE_CODE = 1, 2


class Contents(NamedTuple):
    needs_torch: bool
    machine_code: list[str]  # As in "8.6".
    ptx: list[str]


def _sections(image: mmap.mmap) -> dict[bytes, tuple[int, int]]:
    """The start and end of each."""
    table, size, count, names_index = struct.unpack_from("<Q10xHHH", image, 40)
    entries = [struct.unpack_from("<I20xQQ", image, table + index * size) for index in range(count)]
    names = entries[names_index][1]
    return {
        image[names + name : image.find(b"\0", names + name)]: (start, start + length)
        for name, start, length in entries
    }


def _gpu_code(image: mmap.mmap, start: int, end: int) -> set[tuple[int, int]]:
    """Each entry's kind and architecture. There is a fat binary for each source file."""
    found, position = set(), image.find(_FAT_BINARY, start, end)
    while position >= 0:
        entry, position = position + 16, position + 16 + struct.unpack_from("<Q", image, position + 8)[0]
        while entry < position:
            kind, header_size, size, architecture = struct.unpack_from("<H2xIQ12xI", image, entry)
            found.add((kind, architecture))
            entry += max(header_size + size, 1)
        position = image.find(_FAT_BINARY, position, end)
    return found


def read(file: str | os.PathLike[str]) -> Contents:
    """A file of any other kind holds nothing."""
    try:
        with open(file, "rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as image:
            sections = _sections(image) if image[:6] == b"\x7fELF\x02\x01" else {}
            names = sections.get(b".dynstr", (0, 0))
            needs_torch = any(image.find(name, *names) >= 0 for name in (b"libtorch", b"libc10"))
            code = sorted(_gpu_code(image, *sections.get(b".nv_fatbin", (0, 0))))
    except (OSError, ValueError, IndexError, struct.error):
        return Contents(False, [], [])
    lists = ([f"{gpu // 10}.{gpu % 10}" for kind, gpu in code if kind == wanted] for wanted in (_MACHINE_CODE, _PTX))
    return Contents(needs_torch, *lists)


def runs_on(gpu: str, machine_code: Sequence[str], ptx: Sequence[str]) -> bool:
    """Machine code serves later minors of its major, except on a Jetson. PTX serves everything later.

    A wheel's guard has a copy of this function's source, so it uses nothing from outside.
    """

    def numbers(capability: str) -> tuple[int, ...]:
        return tuple(map(int, capability.rstrip("af").split(".")))

    def serves(code: str) -> bool:
        if code.endswith("a") or gpu in ("5.3", "6.2", "7.2", "8.7", "11.0"):
            return numbers(code) == numbers(gpu)
        return numbers(code)[0] == numbers(gpu)[0] and numbers(code) <= numbers(gpu)

    return any(map(serves, machine_code)) or any(numbers(code) <= numbers(gpu) for code in ptx)
