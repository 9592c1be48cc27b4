"""Removed from Python's standard library and from setuptools."""

from __future__ import annotations

import importlib
import inspect
import sys
import time
from typing import Any, NamedTuple

from fusedops import _versions

clock = time.perf_counter if sys.platform == "win32" else time.process_time


class _ArgSpec(NamedTuple):
    args: list[str]
    varargs: str | None
    keywords: str | None
    defaults: tuple[Any, ...] | None


def getargspec(func: Any) -> _ArgSpec:
    return _ArgSpec(*inspect.getfullargspec(func)[:4])


def parse_version(text: str) -> tuple[int, ...]:
    """For an environment without `packaging`. It orders releases, and counts a pre-release as its release."""
    return _versions.parse_version(text, 3)


def __getattr__(name: str) -> Any:
    if name != "packaging":
        raise AttributeError(name)
    importlib.import_module("packaging.version")  # pkg_resources had this submodule loaded.
    return sys.modules["packaging"]
