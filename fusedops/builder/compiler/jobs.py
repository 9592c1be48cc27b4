"""One run of a compiler, as a record from which its command is made."""

from __future__ import annotations

from typing import NamedTuple

from fusedops.builder.compiler.context import Toolchain
from fusedops.toolchain.architectures import Architectures


class Job(NamedTuple):
    role: str  # nvcc, g++ or gcc.
    sources: list[str]
    folders: list[tuple[str, str]]  # Each with its flag.
    forced: list[str]
    flags: list[str]
    is_cxx: bool
    standard: str | None  # As in "c++17".
    machine_code: list[str]  # If it is empty, the flags name the GPUs.
    ptx: list[str]
    own_gpus: list[str]  # Those that the project's own flags named.
    may_be_lean: bool

    def command(self, toolchain: Toolchain) -> list[str]:
        words = [toolchain.programs[self.role]]
        for flag, folder in self.folders:
            is_for_host = self.role == "nvcc" and flag not in ("-I", "-isystem")
            words += ["-Xcompiler", f"{flag},{folder}"] if is_for_host else [flag, folder]
        words += [word for header in self.forced for word in ("-include", header)]
        words += [f"-std={self.standard}"] if self.standard else []
        if self.role == "nvcc":
            words += ["-ccbin", toolchain.programs["g++"], *Architectures(self.machine_code, self.ptx).flags()]
        # `-x` must come before the sources, and libraries after them.
        linked = [flag for flag in self.flags if _is_linked(flag)]
        return [*words, *(flag for flag in self.flags if not _is_linked(flag)), *self.sources, *linked]


def _is_linked(word: str) -> bool:
    is_library = word.startswith("-l") and word not in ("-lineinfo", "-lib", "-link", "-lto")
    return is_library or (not word.startswith("-") and word.endswith((".a", ".so")))
