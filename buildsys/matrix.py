"""Reads ci/matrix.toml."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from buildsys import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class Line(NamedTuple):
    """One `[lines.*]` table; the file explains the fields."""

    name: str
    toolkit: str
    gcc: str
    architectures: str
    driver: int
    platforms: list[str]
    glibc: dict[str, str]
    nvcc_package: str = ""
    image: str = ""

    @property
    def release(self) -> tuple[int, int]:
        major, minor = self.toolkit.split(".")[:2]
        return int(major), int(minor)


DATA: dict[str, Any] = tomllib.loads((ROOT / "ci" / "matrix.toml").read_text(encoding="utf-8"))
LINES = {name: Line(name, **fields) for name, fields in DATA["lines"].items()}


def nearest_line(release: tuple[int, int]) -> Line:
    """The newest line that is not newer than this toolkit, or else the oldest."""
    ordered = sorted(LINES.values(), key=lambda line: line.release)
    return next((line for line in reversed(ordered) if line.release <= release), ordered[0])
