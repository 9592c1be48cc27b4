"""Finds the installed packages whose compiled modules do not fit this torch or these GPUs."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path
from typing import Any

from fusedops.builder import environment
from fusedops.diagnosis.faults import Fault
from fusedops.prebuilt import binaries, owners

_ERRORS_OF_A_MISFIT = ("undefined symbol", "libtorch", "libc10", "libcudart")


def find(facts: dict[str, Any]) -> list[Fault]:
    """One fault for each package. Modules are loaded in another process, since a misfit may crash."""
    listed = owners.modules_of_packages() if sys.platform == "linux" else iter(())
    others = [(metadata, module) for metadata, module in listed if not metadata.name.startswith("torch-")]
    modules = {str(module): metadata for metadata, module in others if binaries.read(module).needs_torch}
    try:
        errors = environment.ask(sys.executable, "load", "", Path(__file__).parent, *modules) if modules else {}
    except subprocess.SubprocessError:
        errors = {}
    gpus = sorted({gpu["capability"] for gpu in facts["driver"]["gpus"]} if facts["driver"] else ())
    found: dict[Path, Fault] = {}
    for file, metadata in modules.items():
        name, (_, machine_code, ptx) = metadata.name.partition("-")[0], binaries.read(file)
        if any(words in errors.get(file, "") for words in _ERRORS_OF_A_MISFIT):
            problem = f"{name} does not fit this torch ({errors[file]})."
        elif machine_code and gpus and not any(binaries.runs_on(gpu, machine_code, ptx) for gpu in gpus):
            problem = f"{name} has code for the GPUs {' '.join(machine_code)}, and this one is {' '.join(gpus)}."
        else:
            continue
        found.setdefault(metadata, Fault(problem, owners.command_for(metadata)))
    return list(found.values())
