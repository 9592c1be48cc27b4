"""Changes to a job that depend on its source, or on the errors that it has given."""

from __future__ import annotations

import os
import re
from typing import Iterator

from fusedops.builder import cures
from fusedops.builder.compiler import libraries
from fusedops.builder.compiler.context import Toolchain
from fusedops.builder.compiler.includes import Reach
from fusedops.builder.compiler.jobs import Job
from fusedops.builder.cures import Report
from fusedops.builder.events import Event

_DEFAULT_STANDARD = 17  # That of nvcc from 12.0, and of gcc from 11.
# The names of Thrust that no header is named after, in whole or in part.
_THRUST_HEADERS = {
    "execution_policy": "device|host|seq|cuda",
    "extrema": "(min|max|minmax)(_element)?",
    "binary_search": "(lower|upper)_bound|equal_range",
    "functional": "plus|minus|multiplies|divides|maximum|minimum|less|greater|equal_to|logical_.*|placeholders",
    "tuple": "get|tie",
    "device_ptr": "device_pointer_cast",
    "set_operations": "set_.*",
    "logical": "(all|any|none)_of",
}
_OLD_CUB = "Equality|Inequality|Sum|Difference|Division|Max|Min|LaneId|(Constant|Counting|Transform)InputIterator"
# Python 3.11 hid the fields of a frame, which pybind11 read until 2.10.
_OLD_PYBIND = re.compile(r"pybind11/\S+ error: .*(incomplete|no member).*(PyFrameObject|_frame|frame)")
# For each of these cures, the error that it answers and the header that it forces into the file.
_FORCED_AFTER = {
    "cub-names": (
        rf'namespace "cub[^"]*" has no member "({_OLD_CUB})"|"CUB_M(AX|IN)" is undefined',
        "fusedops_old_cub.h",
    ),
    "memory-hints": (r"error.*\bint\b.*\bcudaMemLocation\b", "fusedops_old_memory_hints.h"),
    "to-address": (r'more than one instance of overloaded function "std::__to_address"', "fusedops_to_address.h"),
}


def _year(standard: str | None) -> int | None:
    """03 and 98 count as 0."""
    written = (standard or "").rpartition("+")[2]
    return {"0x": 11, "1y": 14, "1z": 17, "2a": 20, "2b": 23, "98": 0}.get(
        written, int(written) if written.isdigit() else None
    )


def _with_standard(job: Job, year: int) -> Job:
    dialect = "gnu" if job.role != "nvcc" and (job.standard or "").startswith("gnu") else "c"
    return job._replace(standard=f"{dialect}++{year}")


def with_torchs_standard(job: Job, toolchain: Toolchain, report: Report) -> Job:
    """For a file that includes torch."""
    year = _year(job.standard)
    if year is None:
        return _with_standard(job, toolchain.standard)
    done = f"raised its -std to C++{toolchain.standard} where it includes torch"
    return (
        _with_standard(job, toolchain.standard) if year < toolchain.standard and cures.use("std", done, report) else job
    )


def _thrust_headers(reach: Reach, toolchain: Toolchain) -> list[str]:
    """For every name that the project uses, so that one more attempt is enough."""
    candidates = []
    for name in sorted(
        {os.fsdecode(name) for text in reach.texts.values() for name in re.findall(rb"thrust::(\w+)", text)}
    ):
        stem = re.sub("^make_", "", name)
        listed = [header for header, names in _THRUST_HEADERS.items() if re.fullmatch(names, name)]
        parts = [stem, f"iterator/{stem}", stem.rpartition("_")[0], *stem.split("_")]
        headers = (f"thrust/{part}.h" for part in (*listed, *parts))
        candidates += [header for header in headers if os.path.isfile(f"{toolchain.home}/cuda/include/{header}")][:1]
    return list(dict.fromkeys(candidates))


def for_errors(job: Job, errors: str, reach: Reach, toolchain: Toolchain, report: Report) -> Job:
    """The same job if no cure answers these errors."""
    missing = re.search(r"fatal error: (\S+): No such file", errors)
    if missing:
        folders = [
            ("-idirafter", folder) for folder in libraries.folders_with_header(missing.group(1), toolchain, report)
        ]
        return job._replace(folders=[*job.folders, *(folder for folder in folders if folder not in job.folders)])
    needed = re.search(r"#error .* requires at least C\+\+ ?(\d\d)", errors)  # Thrust, CUB and libcu++ say so.
    if needed and cures.use("std", f"raised its -std to C++{needed.group(1)} where it includes Thrust or CUB", report):
        return _with_standard(job, int(needed.group(1)))
    pybind = "-I", f"{toolchain.home}/torch-pybind11"
    if _OLD_PYBIND.search(errors) and pybind not in job.folders and cures.use("old-pybind", "", report):
        return job._replace(folders=[pybind, *job.folders])
    forced, flags = list(job.forced), list(job.flags)
    if re.search(r"""namespace "thrust[^"]*" has no member|is not a member of .thrust""", errors):
        headers = [header for header in _thrust_headers(reach, toolchain) if header not in forced]
        if headers and cures.use("thrust-headers", "the Thrust headers that it uses and does not name", report):
            forced += headers
    for cure, (error, header) in _FORCED_AFTER.items():
        if re.search(error, errors) and header not in forced and cures.use(cure, "", report):
            forced.insert(0, header)  # Before any that includes <memory>.
    has_two_nvtx = re.search(r"(?m)error.*nvtx3|nvtx3\S*: error", errors)
    if has_two_nvtx and "-DCCCL_DISABLE_NVTX" not in flags and cures.use("nvtx", "", report):
        flags.append("-DCCCL_DISABLE_NVTX")
    return job._replace(forced=forced, flags=flags)


def _later_gpus(job: Job) -> Job:
    """For the wanted GPUs that the project's own flags allow: those named, and any later than a plain one."""
    plain = [float(gpu) for gpu in job.own_gpus if gpu[-1].isdigit()]

    def is_allowed(gpu: str) -> bool:
        return gpu in job.own_gpus or any(own <= float(gpu.rstrip("af")) for own in plain)

    return job._replace(machine_code=list(filter(is_allowed, job.machine_code)), ptx=list(filter(is_allowed, job.ptx)))


def guesses(job: Job, uses_torch: bool) -> Iterator[tuple[Job, list[tuple[Event, str]]]]:
    """Jobs that may work where this one has failed, each with what to report if it does."""
    narrow = _later_gpus(job)
    if narrow.machine_code and narrow != job and cures.is_on("later-gpus"):
        detail = f"{os.path.basename(job.sources[0])} only for {' '.join(narrow.machine_code)}"
        yield narrow, [(Event.CURE, f"later-gpus {detail}"), (Event.NARROWED, detail)]
    # The -std may be one that torch has added for its own sake.
    if job.is_cxx and not uses_torch and _year(job.standard) != _DEFAULT_STANDARD and cures.is_on("std"):
        detail = f"compiled {os.path.basename(job.sources[0])} as C++{_DEFAULT_STANDARD}"
        yield _with_standard(job, _DEFAULT_STANDARD), [(Event.CURE, f"std {detail}")]
