"""Turns the output of a failed step into its first error and, only where that shows it, the cause and the cure."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple, Sequence

from fusedops.toolchain.errors import BuildError

# Of gcc, of nvcc, and of ptxas.
_COMPILER_ERROR = re.compile(r"(/[^\n:()]+)(?::(\d+)(?::\d+)?|\((\d+)\)): (?:fatal |catastrophic )?error[^:\n]*: (.*)")
# Those of the tools that a build runs come before Python's, which only say that such a tool has failed.
_OTHER_ERRORS = (
    r"fusedops: .*\nTo fix it: .*",
    r"CMake Error.*\n.*|(?:\S*\bld|nvcc|ptxas)\b.*(?:error|fatal|cannot).*|ninja: error: .*|\S+: fatal error: .*",
    r"\w+(?:Error|Exception)(?:: .*|$)|error: .*",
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
        r"it includes (\S+), of another CUDA or torch",
        r"the project or a flag names \1 itself, or the toolchain has no such header. Remove that path or #include.",
    ),
    (
        r"(\S+): cannot open shared object",
        r"it needs \1, which this torch does not load. Add that library's folder to LD_LIBRARY_PATH, also for running.",
    ),
    (
        r"ninja: error: '(.+?)', needed by .* missing|missing source file '(.+?)'|(\S+\.(?:c|cc|cpp|cu)): No such file",
        r"the source \1\2\3 does not exist. Check that the checkout is whole.",
    ),
    (r"cannot find -l([^\s:]+)", r"it links with the library \1. Install that, or add its folder to LIBRARY_PATH."),
    (r"((?:ATen|c10|torch|THC?)/\S+): No such file", r"this torch has no \1. Use the torch that the README names."),
    (
        r"(\S+): No such file or directory$",
        r"\1 is not part of the project, torch, CUDA or the system. Install its library, or add its folder to CPATH.",
    ),
    (r"undefined symbol: (\S+)", r"it uses \1, which neither its own sources nor this torch define."),
    (
        r"GLIBCXX_[\d.]+. not found",
        "this system's libstdc++ is too old. Use a Python from conda-forge, which has its own.",
    ),
    (
        r"requires \.target sm_(\d+)|not supported on \.target",
        "the code needs a later GPU than one of those asked for. Narrow --arch or TORCH_CUDA_ARCH_LIST.",
    ),
    (
        r"""(namespace|class) "(at|torch|c10)\b[^"]*" has no member|is not a member of .(at|torch|c10)\b"""
        r"|(class|struct) (at|torch|c10)::\S+ has no member",
        "the code uses a name that this torch does not have. Use the torch that the README names, or mend that line.",
    ),
)
_ABOUT_THE_GPU = re.compile(r"(?i)\b(gpu|capabilit|sm_?\d\d|arch|ampere|hopper|ada|blackwell)")
_NO_GUESS = "fusedops does not know the cause. The log has all that the build printed."


class Facts(NamedTuple):
    missing_submodules: Sequence[str] = ()
    gpus: Sequence[str] = ()
    are_gpus_guessed: bool = False
    asked_about_gpu: bool = False


def _first_error(output: str) -> str:
    compiler = _COMPILER_ERROR.search(output)
    if compiler:
        file, line, other_line, message = compiler.groups()
        return f"{os.path.normpath(os.path.realpath(file))}:{line or other_line}: {message}"
    found = (re.search(rf"(?m)^\s*({pattern})", output) for pattern in _OTHER_ERRORS)
    last = (output.strip().splitlines() or ["it printed nothing"])[-1]
    return next((match.group(1) for match in found if match), last).strip()


def _cure(error: str, output: str, facts: Facts) -> str:
    if facts.missing_submodules and re.search("No such file|missing|does not exist|CMakeLists.txt", error):
        return f"the submodule {facts.missing_submodules[0]} is empty. Run `git submodule update --init --recursive`."
    for text in (error, "Killed" if was_killed(output) else ""):
        for pattern, cause in _CAUSES:
            match = re.search(pattern, text)
            if match:
                return match.expand(cause)
    gpus = " ".join(facts.gpus)
    if facts.asked_about_gpu and _ABOUT_THE_GPU.search(error) and not _COMPILER_ERROR.search(output):
        return f"its setup.py was told of the GPUs {gpus}. Name others with --arch or TORCH_CUDA_ARCH_LIST."
    if facts.are_gpus_guessed:
        return (
            f"{_NO_GUESS} With no GPU here, it was for all of torch's: {gpus}. If it needs a later one than "
            f"{facts.gpus[0]}, name yours with --arch or TORCH_CUDA_ARCH_LIST."
        )
    return _NO_GUESS


def was_killed(output: str) -> bool:
    return bool(re.search(r"(?m)Killed signal terminated|^Killed$|died due to signal 9", output))


def explain(name: str, output: str, log: Path, facts: Facts) -> BuildError:
    error = _first_error(output)
    cause, _, own_cure = error.partition("\nTo fix it: ")
    return BuildError(
        f"building {name} failed.\n    {cause}\nThe full log is {log}", own_cure or _cure(error, output, facts)
    )
