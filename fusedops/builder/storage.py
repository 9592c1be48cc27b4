"""What the cache holds, and the bounds on the parts that grow with each build. ccache bounds the objects itself."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from pathlib import Path

from fusedops.toolchain import cache

MOST_WHEEL_BYTES, MOST_LOGS = 2 << 30, 20
_DAYS_OF_A_BUILD = 7  # An older work folder was left by a build that was killed.
# The parts, by the names that their folders begin with. The rest are tools.
PARTS = {
    "objects": ("objects", "outlines-"),
    "wheels": ("built-", "on-demand"),
    "logs": ("logs", "work"),
    "libraries": ("library-",),
}
TOOLS = "tools"


def entries() -> list[Path]:
    """FUSEDOPS_CACHE may name a folder that has other files too, so only those with names of ours count."""
    root = cache.cache_root()
    is_ours = re.compile(r"[\w.+-]+-[0-9a-f]{10}(\.lock)?|objects|on-demand|logs|work").fullmatch
    return sorted(entry for entry in root.iterdir() if is_ours(entry.name)) if root.is_dir() else []


def part_of(entry: Path) -> str:
    return next((part for part, starts in PARTS.items() if entry.name.startswith(starts)), TOOLS)


def size_of(entry: Path) -> int:
    """In bytes. Another build may be changing it."""
    total = 0
    for folder, _, names in os.walk(entry):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(folder, name)).st_size
    return total


def remove(entry: Path) -> None:
    """A folder stops being complete first, so that an interrupted removal leaves nothing that would be used."""
    with contextlib.suppress(OSError):
        (entry / ".complete" if entry.is_dir() else entry).unlink()
    shutil.rmtree(entry, ignore_errors=True)


def _newest_first(pattern: str) -> list[tuple[float, Path]]:
    found = []
    for entry in cache.cache_root().glob(pattern):
        with contextlib.suppress(OSError):
            found.append((entry.stat().st_mtime, entry))
    return sorted(found, reverse=True)


def trim() -> None:
    """Removes the wheels that were used longest ago, apart from the last day's, and old logs and work folders."""
    total, now = 0, time.time()
    for used, folder in _newest_first("built-*"):
        total += size_of(folder)
        if total > MOST_WHEEL_BYTES and now - used > 86400:
            remove(folder)
    for _, log in _newest_first("logs/*")[MOST_LOGS:]:
        remove(log)
    for changed, folder in _newest_first("work/*"):
        if now - changed > _DAYS_OF_A_BUILD * 86400:
            remove(folder)
