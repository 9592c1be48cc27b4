"""What setup.py needs in order to build. Part of the sdist, never of a wheel."""

from __future__ import annotations

import os
import runpy
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PURE_SWITCH = "FUSEDOPS_PURE"


class BuildError(SystemExit):
    """Ends the build with its message and no traceback."""

    def __init__(self, cause: str, cure: str) -> None:
        super().__init__(f"fusedops: {cause}\nTo fix it: {cure}")


def is_pure() -> bool:
    value = os.environ.get(PURE_SWITCH, "")
    if value not in ("", "0", "1"):
        raise BuildError(f"{PURE_SWITCH} is {value!r}.", "set it to 1 for the pure-Python wheel, or unset it.")
    return value == "1"


def version() -> str:
    return str(runpy.run_path(str(ROOT / "fusedops" / "__init__.py"))["__version__"])
