"""Reads what a native module needs and offers, from ELF or PE."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import pefile
from elftools.elf.elffile import ELFFile


class Binary(NamedTuple):
    processor: str  # As the matrix's platforms name it.
    libraries: list[str]
    search_paths: list[str]
    exports: list[str]
    glibc: tuple[int, ...]  # The newest symbol version that it asks for.


def _read_elf(path: Path) -> Binary:
    with path.open("rb") as file:
        elf: Any = ELFFile(file)
        tags = list(elf.get_section_by_name(".dynamic").iter_tags())
        symbols = elf.get_section_by_name(".dynsym").iter_symbols()
        needs = elf.get_section_by_name(".gnu.version_r")
        versions = [version.name for _, versions in (needs.iter_versions() if needs else ()) for version in versions]
        return Binary(
            {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64"}.get(elf["e_machine"], elf["e_machine"]),
            [tag.needed for tag in tags if hasattr(tag, "needed")],
            [getattr(tag, name) for tag in tags for name in ("rpath", "runpath") if hasattr(tag, name)],
            [s.name for s in symbols if s["st_shndx"] != "SHN_UNDEF" and s["st_info"]["bind"] != "STB_LOCAL"],
            max((tuple(map(int, name[6:].split("."))) for name in versions if name.startswith("GLIBC_2")), default=()),
        )


def _read_pe(path: Path) -> Binary:
    pe = pefile.PE(data=path.read_bytes())
    exports = pe.DIRECTORY_ENTRY_EXPORT.symbols if hasattr(pe, "DIRECTORY_ENTRY_EXPORT") else []
    return Binary(
        pefile.MACHINE_TYPE[pe.FILE_HEADER.Machine].rpartition("_")[2].lower().replace("amd64", "x64"),
        [entry.dll.decode().lower() for entry in getattr(pe, "DIRECTORY_ENTRY_IMPORT", [])],
        [],
        [(symbol.name or b"?").decode() for symbol in exports],
        (),
    )


def read(path: Path) -> Binary:
    return _read_pe(path) if path.suffix in (".pyd", ".dll") else _read_elf(path)
