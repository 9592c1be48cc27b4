"""Imported first by each script in this folder. It makes the repository importable, and on a Python older than the
scripts need it runs the script again with a newer one."""

import os
import subprocess
import sys
from pathlib import Path

_FOLDER = Path(__file__).resolve().parent
sys.path.insert(0, str(_FOLDER.parent))

from fusedops.toolchain import pythons  # noqa: E402

_STARTED_BY = "FUSEDOPS_STARTED_BY"
USERS_PYTHON = os.environ.pop(_STARTED_BY, sys.executable)

if sys.version_info < pythons.NEEDED:
    try:
        _python = pythons.provide(_FOLDER / "conda_install.py")
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"fusedops: {error}", file=sys.stderr)
        _python = None
    if _python is None:
        sys.exit(
            f"fusedops: the scripts in ci/ need Python 3.11 or later, this is {sys.version.split()[0]}, and no newer "
            "one could be fetched.\n"
            "To fix it: run them with a newer Python. The wheel that they build works from Python 3.7."
        )
    sys.exit(subprocess.call([_python, *sys.argv], env={**os.environ, _STARTED_BY: sys.executable}))
