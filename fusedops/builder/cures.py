"""What the builder does about each thing that stands in a build's way.

docs/extending.md says how to add one.
"""

from __future__ import annotations

from typing import Callable, NamedTuple

from fusedops._settings import NO_CURES, switched_off
from fusedops.builder import events
from fusedops.builder.events import Event

Report = Callable[[Event, str], None]


class Cure(NamedTuple):
    name: str
    module: str  # Where it acts, within this package.
    answers: str
    done: str  # What a build prints, with a detail in place of {}.


CURES = {
    cure.name: cure
    for cure in (
        Cure("architectures", "compiler/flags.py", "its own -gencode or -arch", "replaced its own architecture flags"),
        Cure("later-gpus", "compiler/remedies.py", "code for only some wanted GPUs", "built {}, as its own flags ask"),
        Cure("std", "compiler/remedies.py", "a -std that torch or the code cannot use", "{}"),
        Cure("strict-flags", "compiler/flags.py", "-Werror, -march=native", "left out {}"),
        Cure("c-files", "compiler/flags.py", "C files, which torch hands to g++", "compiled its C files as C"),
        Cure("kernel-stubs", "compiler/flags.py", "CUDA 13's hidden kernel stubs", ""),
        Cure(
            "relative-includes",
            "compiler/search.py",
            "an include folder that is relative to setup.py",
            "looked for its relative include folders beside setup.py",
        ),
        Cure("libraries", "compiler/libraries.py", "a missing library", "brought {} from conda-forge"),
        Cure("thrust-headers", "compiler/remedies.py", "Thrust's headers left out", "included {}"),
        Cure("cub-names", "compiler/remedies.py", "what CUDA 13's CUB dropped", "restored CUB's old functors"),
        Cure(
            "memory-hints",
            "compiler/remedies.py",
            "cudaMemPrefetchAsync and cudaMemAdvise as before CUDA 13",
            "let the hints for managed memory take a device's number",
        ),
        Cure(
            "to-address",
            "compiler/remedies.py",
            "a shared_ptr to one of Thrust's types",
            "kept libcu++'s __to_address from clashing with libstdc++'s",
        ),
        Cure("nvtx", "compiler/remedies.py", "two copies of nvtx3", "kept CUB from including a second nvtx3"),
        Cure("old-pybind", "compiler/remedies.py", "a pybind11 older than Python", "used torch's pybind11 for its own"),
        Cure("dispatch", "headers", "AT_DISPATCH_*(x.type(), ...)", "let AT_DISPATCH take x.type()"),
        Cure("old-macros", "headers", "AT_CHECK, CHECK_EQ", "restored torch's old macros for checks"),
        Cure("std-headers", "headers", "a missing <cstdint> or the like", ""),
        Cure("thc", "headers", "TH/TH.h, THC/THC.h", "stood in for the headers of TH and THC"),
        Cure("thrust-functors", "headers", "thrust::unary_function", "kept Thrust's base classes for functors"),
        Cure("lerp", "headers", "its own lerp", "kept C++20's lerp from clashing with its own"),
        Cure(
            "gpu-questions",
            "startup/sitecustomize.py",
            "it asks torch about the GPU",
            "answered its questions about the GPU as the target machine would",
        ),
        Cure(
            "locals",
            "startup/sitecustomize.py",
            "exec() and then locals()",
            "let locals() see what exec() has set, as before Python 3.13",
        ),
        Cure("force-cuda", "workshop.py", "it needs FORCE_CUDA or the like", "set {}"),
        Cure("old-cmake", "workshop.py", "a CMakeLists.txt for a CMake before 3.5", ""),
        Cure("cmake-python", "projects.py", "CMake finds no headers of Python", "set {}"),
        Cure("force-build", "projects.py", "it downloads a wheel that does not work", "set {}"),
        Cure("switches", "plans.py", "it leaves its extension out by default", "set {}"),
        Cure("undeclared-imports", "projects.py", "setup.py imports Cython or the like", "brought {} for the build"),
        Cure("memory", "projects.py", "the compiler is killed", "went on with MAX_JOBS={}"),
        Cure("submodules", "plans.py", "an empty git submodule", "fetching the submodule {}"),
    )
}


def is_on(name: str) -> bool:
    return not {CURES[name].name, "all"} & set(switched_off(NO_CURES))


def use(name: str, detail: str = "", report: Report = events.report) -> bool:
    """Whether the cure may be used. If so, the build is told that it has been."""
    if is_on(name):
        report(Event.CURE, f"{name} {detail}")
    return is_on(name)


def described(event_text: str) -> str:
    name, _, detail = event_text.partition(" ")
    return CURES[name].done.format(detail)
