"""What the installed wheel was built for. Imports no torch."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple


class BuildInfo(NamedTuple):
    line: str  # "cu121"
    toolkit: str  # "12.1.105"
    machine_code: list[str]  # ["5.0", ..., "9.0"]
    ptx: list[str]


def read() -> BuildInfo | None:
    """Return the record that the build wrote beside the binary, or None for the pure-Python wheel."""
    path = Path(__file__).with_name("_build.json")
    return BuildInfo(**json.loads(path.read_text(encoding="utf-8"))) if path.is_file() else None
