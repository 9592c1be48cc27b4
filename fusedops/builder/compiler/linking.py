"""Corrects a linker's arguments. CUDA's and torch's libraries are always ours, and the system's come last."""

from __future__ import annotations

import os
import platform
import subprocess
from typing import Iterable

from fusedops.builder import cures, events
from fusedops.builder.compiler import libraries
from fusedops.builder.compiler.context import Toolchain
from fusedops.builder.events import Event

_SYSTEM = ("/usr/local/lib", "/usr/local/lib64", f"/usr/lib/{platform.machine()}-linux-gnu", "/usr/lib64", "/usr/lib")


def _find(name: str, folders: Iterable[str]) -> str | None:
    files = (os.path.join(folder, f"lib{name}{suffix}") for folder in folders for suffix in (".so", ".a"))
    return next(filter(os.path.isfile, files), None)


def _has_compiler(name: str, toolchain: Toolchain) -> bool:
    """Whether the library comes with gcc or its sysroot."""
    questions = ([toolchain.programs["gcc"], f"-print-file-name=lib{name}{suffix}"] for suffix in (".so", ".a"))
    return any(subprocess.check_output(question, env={}).startswith(b"/") for question in questions)


def _library(name: str, searched: list[str], toolchain: Toolchain) -> list[str]:
    """The words in place of -lNAME."""
    if name.startswith(":") or _find(name, searched) or _has_compiler(name, toolchain):
        return [f"-l{name}"]
    if name == "nvToolsExt" and cures.is_on("nvtx"):  # Its successor is all in headers.
        return []
    listed = [folder for folder in os.environ.get("LIBRARY_PATH", "").split(os.pathsep) if folder]
    conda = [f"{toolchain.conda_prefix}/lib"] if toolchain.conda_prefix else []
    file = _find(name, [*listed, *conda, *_SYSTEM])
    if file is None:
        file = _find(name, libraries.folders_with_library(name, toolchain, events.report))
        if file is None:
            return [f"-l{name}"]
        events.report(Event.LINKED, file)
    folder = os.path.dirname(file)
    return [file] if folder in _SYSTEM else [file, "-Xlinker", f"-rpath={folder}"]


def corrected(role: str, words: list[str], toolchain: Toolchain) -> list[str]:
    ours = [f"{toolchain.home}/cuda/lib64", f"{toolchain.home}/torch-libraries"]
    joined, remaining = [], iter(words)
    for word in remaining:
        joined.append(word + next(remaining, "") if word in ("-L", "-l") else word)
    searched = [*ours, *(word[2:] for word in joined if word.startswith("-L"))]
    result = [f"-L{folder}" for folder in ours]
    for before, word in zip(["", *joined], joined):
        own = [
            path for path in (os.path.join(folder, os.path.basename(word)) for folder in ours) if os.path.isfile(path)
        ]
        if word.startswith("-l") and word not in ("-lineinfo", "-lib", "-link", "-lto") and before != "-Xlinker":
            result += _library(word[2:], searched, toolchain)
        elif not (own and os.path.isabs(word) and before != "-o"):
            result.append(word)
        elif own[0].startswith(ours[0]) and role != "nvcc":
            # torch's CMake files name CUDA libraries that the module may not call, and that torch may not load for it.
            result += ["-Wl,--push-state,--as-needed", own[0], "-Wl,--pop-state"]
        else:
            result.append(own[0])
    return result
