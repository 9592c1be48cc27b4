"""Runs a job until it compiles or no cure is left. Only the last plain attempt's errors are shown."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from fusedops.builder.compiler import includes, lean, remedies, search
from fusedops.builder.compiler.context import Toolchain, is_within
from fusedops.builder.compiler.jobs import Job
from fusedops.builder.events import Event

# nvcc and gcc would take folders or flags from these. The wrapper has put what it accepts of them on the command line.
_UNWANTED_VARIABLES = (
    *search.LIST_VARIABLES,
    *("LIBRARY_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX", "CONDA_BUILD_SYSROOT"),
    *("INCLUDES", "SYSTEM_INCLUDES", "LIBRARIES", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"),
)


class Outcome(NamedTuple):
    status: int
    errors: str
    events: list[tuple[Event, str]]


def variables() -> dict[str, str]:
    """Messages are in English, since cures are chosen by them."""
    return {**{name: value for name, value in os.environ.items() if name not in _UNWANTED_VARIABLES}, "LANGUAGE": "en"}


def _run(job: Job, ending: list[str], toolchain: Toolchain) -> tuple[int, str]:
    result = subprocess.run([*job.command(toolchain), *ending], env=variables(), stderr=subprocess.PIPE, check=False)
    return result.returncode, os.fsdecode(result.stderr)


def _reach(job: Job, toolchain: Toolchain) -> includes.Reach:
    ours = search.ours(toolchain)
    real = {folder: os.path.realpath(folder) for _, folder in job.folders}
    folders = [name for name, path in real.items() if not (is_within(path, *ours) or search.is_of_the_system(path))]
    forced = [os.path.join(folder, name) for name in job.forced for folder in (".", *folders)]
    reach = includes.follow(list(filter(os.path.isfile, [*job.sources, *forced])), folders)
    reach.others.update(job.forced)
    return reach


def run(job: Job, ending: list[str], toolchain: Toolchain, scratch: Path) -> Outcome:
    """`ending` has the flags that name the results."""
    said: list[tuple[Event, str]] = []

    def report(event: Event, text: str) -> None:
        said.append((event, text))

    reach = _reach(job, toolchain)
    if job.is_cxx and reach.uses_torch:
        job = remedies.with_torchs_standard(job, toolchain, report)
    was_lean = is_lean = lean.prepare(job, reach, toolchain, scratch)
    while True:
        status, errors = _run(lean.apply(job, toolchain, scratch) if is_lean else job, ending, toolchain)
        if status == 0 and not (is_lean and lean.MISSING_CODE.search(errors)):
            if was_lean:
                report(Event.LEAN if is_lean else Event.NOT_LEAN, job.sources[0])
            return Outcome(0, errors, said)
        cured = remedies.for_errors(job, errors, reach, toolchain, report)
        if cured == job and not is_lean:
            break
        job, is_lean = cured, is_lean and cured != job
    for guess, also in remedies.guesses(job, reach.uses_torch):
        guess_status, warnings = _run(guess, ending, toolchain)
        if guess_status == 0:
            return Outcome(0, warnings, [*said, *also])
    return Outcome(status, errors, said)
