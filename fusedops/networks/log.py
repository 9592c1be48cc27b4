"""With FUSEDOPS_LOG=1, says once what is done with each method."""

from __future__ import annotations

from types import FunctionType

from fusedops import _log
from fusedops._settings import LOG


def name_of(function: FunctionType) -> str:
    has_no_file = "__file__" not in function.__globals__ and function.__module__ != "__main__"
    return f"{function.__qualname__} of {'a pickle' if has_no_file else function.__module__}"


def note(function: FunctionType, what: str) -> None:
    if LOG.is_on():
        _log.say(f"{name_of(function)} {what}.")
