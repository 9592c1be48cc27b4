"""Lean headers: a folder of stand-ins, ahead of torch's own, for the headers whose code a file does not need.

A stand-in is its header without the code. It keeps every #include, #define and #if. So the file sees the same macros
and the same standard headers, in the same order.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from fusedops.builder.compiler import outlines, search
from fusedops.builder.compiler.context import Toolchain
from fusedops.builder.compiler.includes import Reach
from fusedops.builder.compiler.jobs import Job
from fusedops.builder.compiler.needs import FUNCTIONS, NATIVE_FUNCTIONS, Names, Needs
from fusedops.builder.compiler.outlines import OPS, Outlines

FOLDER = "lean"
# The minors of torch 2 on which tests/builder/test_lean.py has found, with --torch-minors, the same program.
MINORS = range(1, 17)
# It compiles, and would fail to load.
MISSING_CODE = re.compile("used but never defined|was referenced but not defined")


def knows(torch: str) -> bool:
    """Not a nightly build, whose headers are those of no release."""
    version = re.fullmatch(r"2\.(\d+)\.\d+(\.post\d+)?(\+\w+)?", torch)
    return version is not None and int(version.group(1)) in MINORS


def _without_unneeded_ops(header: str, known: Outlines, whole: set[str]) -> str:
    """The operators' own headers define no macro, and are too many to stand in for."""
    lines = known.text(header).splitlines(keepends=True)
    unneeded = {f"#include <{each}>" for each in known[header].includes if each.startswith(OPS) and each not in whole}
    brought = [f"#include <{each}>\n" for each in known[header].includes if not each.startswith(OPS)]
    return "".join([*(line for line in lines if line.strip() not in unneeded), *brought * (header == NATIVE_FUNCTIONS)])


def _write(folder: Path, known: Outlines, needs: Needs) -> None:
    texts = {header: known[header].directives for header in needs.reached - needs.whole}
    for header in {FUNCTIONS, NATIVE_FUNCTIONS} & needs.whole:
        texts[header] = _without_unneeded_ops(header, known, needs.whole)
    files = {folder / name: text for header, text in texts.items() for name in outlines.spellings(header)}
    for parent in {file.parent for file in files}:
        parent.mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        file.write_text(text, encoding="latin-1")


def _torchs_place(job: Job, toolchain: Toolchain) -> int | None:
    """Among its folders. The compiler searches all that have -I first."""
    own = search.torch_folders(toolchain)
    places = [index for index, (_, folder) in enumerate(job.folders) if os.path.realpath(folder) in own]
    return min(places, key=lambda index: job.folders[index][0] != "-I", default=None)


def prepare(job: Job, reach: Reach, toolchain: Toolchain, scratch: Path) -> bool:
    """Writes the stand-ins, and returns whether there are any."""
    if not (job.may_be_lean and job.is_cxx and reach.uses_torch and reach.is_complete):
        return False
    texts = (outlines.without_comments(text.decode("latin-1"), keeps_strings=False) for text in reach.texts.values())
    names = Names("\n".join([*texts, *(flag for flag in job.flags if "-D" in flag)]))
    if "__COUNTER__" in names.all or _torchs_place(job, toolchain) is None:  # torch's code advances that counter.
        return False
    known = Outlines(toolchain)
    needs = Needs(known, set(filter(None, map(known.find, reach.others))), names)
    _write(scratch / FOLDER, known, needs)
    return (scratch / FOLDER).exists()


def apply(job: Job, toolchain: Toolchain, scratch: Path) -> Job:
    index = _torchs_place(job, toolchain) or 0
    stand_ins = job.folders[index][0], str(scratch / FOLDER)
    return job._replace(folders=[*job.folders[:index], stand_ins, *job.folders[index:]])
