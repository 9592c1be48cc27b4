"""With FUSEDOPS_LOG=1, says once what is done with each method."""

from __future__ import annotations

import os
import sys
from typing import Any

_said: set[str] = set()


def is_on() -> bool:
    return os.environ.get("FUSEDOPS_LOG", "0") not in ("", "0")


def note(function: Any, what: str) -> None:
    if not is_on():
        return
    name = function.__qualname__ if "<locals>" not in function.__qualname__ else function.__name__
    module = "a pickle" if function.__module__.startswith("_imported_module_") else function.__module__
    line = f"fusedops: {name} of {module} {what}."
    if line not in _said:
        _said.add(line)
        print(line, file=sys.stderr)
