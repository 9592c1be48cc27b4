"""Imported first by each script in this folder. It makes the repository importable, and on a Python older than the
scripts need it runs the script again with a newer one."""

import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import buildsys  # noqa: F401 - It makes the next line take the clone's code.
from fusedops.toolchain import pythons

_STARTED_BY = "FUSEDOPS_STARTED_BY"
USERS_PYTHON = os.environ.pop(_STARTED_BY, sys.executable)

if sys.version_info < pythons.NEEDED:
    _python = pythons.provide()
    if _python is None:
        sys.exit(
            f"fusedops: the scripts in ci/ need Python 3.11 or later, this is {sys.version.split()[0]}, and no newer "
            "one could be fetched.\n"
            "To fix it: run them with a newer Python. The wheel that they build works from Python 3.7."
        )
    sys.exit(subprocess.call([_python, *sys.argv], env={**os.environ, _STARTED_BY: sys.executable}))
