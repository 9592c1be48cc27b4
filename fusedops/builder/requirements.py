"""Brings the Python packages that a project needs for building and that the target's environment lacks.

They are kept in the cache and come last on the build's path, so the environment is unchanged and its packages win.
"""

from __future__ import annotations

import json
import re
from pathlib import Path

from fusedops.builder.environment import IN_TARGET
from fusedops.builder.workshop import Workshop
from fusedops.toolchain import cache
from fusedops.toolchain.errors import BuildError

# Old setup.py files import these without declaring them. Any other name is left to the user, since the project of that
# name may be a stranger's.
_UNDECLARED = ("Cython", "cffi", "ninja", "numpy", "psutil", "pybind11")


def _missing(workshop: Workshop, imported: list[str]) -> list[str]:
    question = workshop.folder / "requirements.json"
    question.write_text(json.dumps([workshop.happened("pyproject")[:1], imported]), encoding="utf-8")
    workshop.run(workshop.target.python, IN_TARGET, "missing", question)
    return list(json.loads(question.read_text(encoding="utf-8")))


def _install(workshop: Workshop, requirement: str) -> bool:
    """Without its dependencies, which `_missing` finds next: pip would not see that the target has torch."""
    python = workshop.target.python

    def make(folder: Path) -> None:
        workshop.run(python, "-m", "pip", "install", "--no-deps", "--target", folder, "--", requirement)

    try:
        folder = cache.cached(
            "requirement", (python, workshop.target.abi, requirement), make, f"Fetching {requirement}"
        )
    except BuildError:  # The project may build without it. If not, its own error says more.
        return False
    (workshop.brought / folder.name).symlink_to(folder)
    workshop.tell("cure", f"brought {requirement} for the build")
    return True


def bring(workshop: Workshop, failure: BuildError) -> bool:
    """After a failed build. Returns whether anything was brought, so that another try may succeed."""
    imported = [name for name in re.findall(r"No module named '(\w+)", str(failure.code)) if name in _UNDECLARED]
    brought = False
    while True:
        untried = [name for name in _missing(workshop, imported) if name not in workshop.happened("requirement")]
        if not untried:
            return brought
        for requirement in untried:
            workshop.tell("requirement", requirement)
            brought |= _install(workshop, requirement)
