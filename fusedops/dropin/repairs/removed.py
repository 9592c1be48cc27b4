"""Reads removed.txt, the table of removed names and arguments. That file explains its columns."""

from __future__ import annotations

import importlib
import os
from typing import Any, NamedTuple


class Row(NamedTuple):
    repair: str
    module: str
    old: str  # As the table spells it.
    now: str  # Empty if nothing is exactly equivalent.
    advice: str  # For such a row, what to write instead.

    @property
    def path(self) -> str:
        """Within the module: "sqrtm", or "Axes.grid"."""
        return self.old.partition("(")[0]

    @property
    def argument(self) -> str:
        return self.old.partition("(")[2].rstrip("=)")

    @property
    def is_module(self) -> bool:
        return self.old == "import"

    @property
    def is_stub(self) -> bool:
        return self.old.endswith("()")

    def resolve(self) -> Any:
        """Import what the row maps to. Raises ImportError or AttributeError if this library's version lacks it too."""
        *preferred, last = self.now.split("|")
        for place in preferred:
            try:
                return _fetch(place)
            except (ImportError, AttributeError):
                continue
        return _fetch(last)


def _fetch(place: str) -> Any:
    module, _, path = place.partition(":")
    found = importlib.import_module(module, f"{__package__}.equivalents")
    for name in filter(None, path.split(".")):
        found = getattr(found, name)
    return found


def _read() -> list[Row]:
    rows, repair = [], ""
    with open(os.path.join(os.path.dirname(__file__), "removed.txt"), encoding="utf-8") as file:
        for line in file:
            if line.startswith("["):
                repair = line.strip("[]\n")
            elif line.strip() and not line.startswith("#"):
                module, old, now = line.strip().split(None, 2)
                rows.append(Row(repair, module, old, *(("", now[2:]) if now.startswith("- ") else (now, ""))))
    return rows


ROWS = _read()
