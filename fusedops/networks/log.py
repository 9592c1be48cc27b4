"""With FUSEDOPS_LOG=1, says once what is done with each method."""

from __future__ import annotations

import sys
from typing import Any

from fusedops._settings import LOG

_said: set[str] = set()


def name_of(function: Any) -> str:
    module = "a pickle" if function.__module__.startswith("_imported_module_") else function.__module__
    return f"{function.__qualname__} of {module}"


def note(function: Any, what: str) -> None:
    if not LOG.is_on():
        return
    line = f"fusedops: {name_of(function)} {what}."
    if line not in _said:
        _said.add(line)
        print(line, file=sys.stderr)
