"""Turns the output of a failed step into its first error, the likely cause, and the cure."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Sequence

from fusedops.toolchain.errors import BuildError

# Of gcc, of nvcc, and of ptxas.
_COMPILER_ERROR = re.compile(r"(/[^\n:()]+)(?::(\d+)(?::\d+)?|\((\d+)\)): (?:fatal |catastrophic )?error[^:\n]*: (.*)")
_OTHER_ERROR = re.compile(
    r"^\s*(\w+(?:Error|Exception): .*|CMake Error.*\n.*|(?:\S*ld|nvcc|ptxas).*(?:error|fatal|cannot).*|error: .*)",
    re.MULTILINE,
)

_CAUSES = (
    (r"Killed|out of memory|bad_alloc", "the compiler ran out of memory. Set MAX_JOBS to a lower number."),
    (r"No module named '(\w+)", r"the build imports \1. Install it in the target's environment."),
    (r"CMake Error.*find_package", "CMake lacks a package. Install that, and add its folder to CMAKE_PREFIX_PATH."),
    (
        r"longintrepr\.h|tp_print|__[Pp]yx_",
        "an old Cython wrote that file, for an older Python. Run today's Cython on its .pyx, or use an older Python.",
    ),
    (
        r"(\S+): cannot open shared object",
        r"it needs \1, which this torch does not load. Add that library's folder to LD_LIBRARY_PATH, also for running.",
    ),
    (
        r"(\S+): No such file or directory",
        r"\1 is not part of the project, torch or CUDA. Install it, and add its folder to CPATH.",
    ),
    (r"cannot find -l(\S+)", r"it links with the library \1. Install that, and add its folder to LIBRARY_PATH."),
    (r"undefined symbol: (\S+)", r"it uses \1, which neither it nor this torch defines. It may be for another torch."),
    (
        r"GLIBCXX_[\d.]+. not found",
        "this system's libstdc++ is too old. Use a Python from conda-forge, which has its own.",
    ),
    (r"No matching distribution", "pip found no source distribution of that name. Give its git URL or a folder."),
    (
        r"requires \.target sm_(\d+)|__CUDA_ARCH__",
        "the code needs a later GPU than one of those asked for. Narrow --arch.",
    ),
    (
        r"\b(at|torch|c10)::|\bTH[A-Z]",
        "the code uses a part of torch that has changed. Use an older torch, or mend that line.",
    ),
    (
        r"^(Assertion|Attribute|FileNotFound|Import|Key|Name|Syntax|Type|Value)Error:",
        "its own build script has stopped. The log shows where. It may be for an older Python or torch.",
    ),
)
_UNKNOWN = "the code does not compile with this torch and CUDA. Use the versions that its authors name, or mend it."


def _first_error(output: str) -> str:
    compiler = _COMPILER_ERROR.search(output)
    if compiler:
        file, line, other_line, message = compiler.groups()
        return f"{os.path.normpath(os.path.realpath(file))}:{line or other_line}: {message}"
    other = _OTHER_ERROR.search(output)
    return (other.group(1) if other else (output.strip().splitlines() or ["it printed nothing"])[-1]).strip()


def explain(name: str, output: str, log: Path, missing_submodules: Sequence[str] = ()) -> BuildError:
    error = _first_error(output)
    texts = (error, output if "Killed" in output else "")
    matches = ((re.search(pattern, text), cause) for text in texts for pattern, cause in _CAUSES)
    cause = next((match.expand(cause) for match, cause in matches if match), _UNKNOWN)
    if missing_submodules and "No such file" in error:
        cause = f"the submodule {missing_submodules[0]} is empty. Run `git submodule update --init --recursive`."
    return BuildError(f"building {name} failed.\n    {error}\nThe full log is {log}", f"probably {cause}")
