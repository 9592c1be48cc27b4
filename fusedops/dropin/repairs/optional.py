"""Lets a known program start without a package that only its metrics or its face alignment need.

The failed import gives a stand-in, which raises the error at its first use. sys.modules never holds a stand-in, so a
library or a `try` statement that looks for the package gets the truth.
"""

from __future__ import annotations

import builtins
import re
import sys
from types import FunctionType
from typing import Any, Callable, NoReturn

from fusedops._wrapping import around
from fusedops.dropin import content
from fusedops.dropin.repairs import callers

_PACKAGE = r"(?:tensorflow(?:_gan|_hub|_probability|_addons)?|jax|dlib)\b"
SIGN = rf"(?m)^[ \t]*(?:import|from) +{_PACKAGE}"
# Programs fetch a metric's network at their start, hours before they need it.
_DEFERRED_CALLS = ("tensorflow_hub.load", "tensorflow_hub.KerasLayer")


class _Absent:
    def __init__(self, path: str, error: Exception) -> None:
        self.__path, self.__error = path, error

    def __getattr__(self, name: str) -> _Absent:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Absent(f"{self.__path}.{name}", self.__error)

    def __call__(self, *arguments: Any, **_: Any) -> _Absent:
        is_decorating = len(arguments) == 1 and isinstance(arguments[0], FunctionType)
        if self.__path in _DEFERRED_CALLS or (is_decorating and self.__path.endswith((".function", ".jit"))):
            return _Absent(f"{self.__path}(...)", self.__error)
        return self.__fail()

    def __fail(self, *_: object) -> NoReturn:
        package = self.__path.partition(".")[0]
        raise ImportError(
            f"This step uses {self.__path}, and importing {package} failed ({self.__error!r}). fusedops let the "
            f"program start without it. Install a {package} that works, or leave this step out."
        ) from self.__error

    __bool__ = __iter__ = __getitem__ = __mro_entries__ = __fail


def _import(original: Callable[..., Any], name: str, *given: Any, **named: Any) -> Any:
    try:
        return original(name, *given, **named)
    except Exception as error:
        frame = callers.caller()
        is_statement = len(given) == 4 and not given[3] and callers.operations(frame)[0] == "IMPORT_NAME"
        if not (is_statement and re.match(_PACKAGE, name)) or callers.is_library(frame) or callers.is_guarded(frame):
            raise
        if "tflib" in frame.f_globals.get("__name__", ""):  # There TensorFlow runs the network itself.
            raise
        return _Absent(name if given[2] else name.partition(".")[0], error)


def defer_failed_imports() -> None:
    """Only for a program that has such an import, since every later import then passes through here."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if script and any(re.search(SIGN.encode(), code) for _, code in content.program_files(script)):
        around(builtins, "__import__", _import)
