"""Compiles one file through ccache.

The compiler runs in a scratch folder that has a link for the source's folder and for each include folder. So its
command, the headers' paths and __FILE__ are the same in every checkout and environment, and on every machine. What
ccache takes for the compiler is this module's `main`, so cures and lean headers cost nothing on a hit.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from fusedops.builder import events
from fusedops.builder.compiler import attempts, context, rules
from fusedops.builder.compiler.attempts import Outcome
from fusedops.builder.compiler.context import Toolchain, is_within
from fusedops.builder.compiler.jobs import Job
from fusedops.builder.events import Event
from fusedops.toolchain import cache, ccache

OBJECT, RULE = "made.o", "made.d"
_JOB = "job.json"
_EVENTS = "fusedops events: "  # Begins a line of standard error, which ccache keeps with the object.


def compile_in(scratch: Path, job: Job, toolchain: Toolchain) -> Outcome:
    """The job's paths are relative to `scratch`, where the object and its rule are left."""
    described = json.dumps(job)
    (scratch / _JOB).write_text(described, encoding="utf-8")
    key = f"-DFUSEDOPS_JOB={hashlib.sha256(described.encode()).hexdigest()}"
    words = ["-x", "c++", "-c", job.sources[0], "-o", OBJECT, "-MD", "-MF", RULE, key]
    variables = {**attempts.variables(), **ccache.variables(toolchain.identity), "CCACHE_COMPILERTYPE": "other"}
    command = [toolchain.programs["ccache"], f"{toolchain.home}/compile", *words]
    result = subprocess.run(command, cwd=scratch, env=variables, stderr=subprocess.PIPE, check=False)
    errors, _, said = os.fsdecode(result.stderr).partition(_EVENTS)
    found = json.loads(said.partition("\n")[0] or "[]")
    return Outcome(result.returncode, errors, [(Event(value), text) for value, text in found])


def _portable(files: list[str], toolchain: Toolchain) -> list[str]:
    """The toolchain's identity stands for its headers. Our other folders lie at the same place beside every scratch."""
    root = os.path.realpath(cache.cache_root())
    kept = [file for file in files if not is_within(file, *toolchain.folders) and not re.match(r"(\./)?lean/", file)]
    return [os.path.relpath(file) if is_within(file, root) else file for file in kept]


def main(home: str, *words: str) -> int:
    if "-E" in words:  # ccache has met __TIME__. It goes on to compile without the cache.
        return 1
    toolchain, job = context.read_toolchain(Path(home)), Job(*json.loads(Path(_JOB).read_text(encoding="utf-8")))
    job = job._replace(folders=[(flag, folder) for flag, folder in job.folders])
    events.report(Event.COMPILING, os.path.realpath(job.sources[0]))
    outcome = attempts.run(job, ["-o", OBJECT, "-MD", "-MF", RULE], toolchain, Path("."))
    if outcome.status == 0:
        rules.write(Path(RULE), OBJECT, _portable(rules.read(Path(RULE)), toolchain))
    said = json.dumps([(event.value, text) for event, text in outcome.events])
    sys.stderr.buffer.write(os.fsencode(f"{outcome.errors}{_EVENTS}{said}\n"))
    return outcome.status
