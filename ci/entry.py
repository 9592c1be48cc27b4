"""Imported first by each script in this folder: checks Python's version and makes the repository importable."""

import sys
from pathlib import Path

if sys.version_info[:2] < (3, 11):  # noqa: UP036
    sys.exit(
        f"fusedops: the scripts in ci/ need Python 3.11 or later, and this is {sys.version.split()[0]}.\n"
        "To fix it: run them with a newer Python. The wheel that they build works from Python 3.7."
    )
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
