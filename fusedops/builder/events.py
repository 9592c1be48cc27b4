"""What the processes within a build tell the one that runs it. They append lines of JSON to one file."""

from __future__ import annotations

import enum
import json
import os

WORK = "FUSEDOPS_WORK"  # Names the folder of the build that a process belongs to.


class Event(enum.Enum):
    """startup/sitecustomize.py cannot import this module, and writes the values."""

    PLANNED = "planned"  # The number of files that setuptools is about to compile.
    COMPILING = "compiling"  # A source file that is not in the cache of objects.
    COMPILED = "compiled"  # A source file, also if its object came from the cache.
    FAILED = "failed"
    LEAN = "lean"  # A source file that was compiled with lean headers.
    NOT_LEAN = "not lean"  # One that failed with them, and compiled with torch's own.
    READ = "read"  # A source or header that is neither the toolchain's, torch's nor Python's.
    CURE = "cure"  # Its name, and then a space and the detail.
    NARROWED = "narrowed"  # A source file that has code for only some of the wanted GPUs.
    LINKED = "linked"  # A library from our cache.
    ASKED_NVCC = "asked nvcc"
    FETCHING = "fetching"
    WHEEL = "wheel"  # The path of the one that the project's backend has made.
    CONFIGURED = "configured"  # The backend was given settings, on which that wheel may depend.
    REUSED = "reused"  # The backend has not run: its wheel is the one from the cache.


def report(event: Event, text: str = "") -> None:
    if WORK in os.environ:
        with open(os.path.join(os.environ[WORK], "events"), "a", encoding="utf-8") as events:
            events.write(json.dumps([event.value, text]) + "\n")
