"""Comparing versions without `packaging`, which users may not have."""

from __future__ import annotations

import re

OLDEST_TORCH = 1, 7


def parse_version(text: str, parts: int = 2) -> tuple[int, ...]:
    """The leading numbers: (2, 11) for "2.11.0+cu130"."""
    return tuple(map(int, re.findall(r"\d+", text)[:parts]))
