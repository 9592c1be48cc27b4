"""Who is asking for a removed name: a program, a library that uses it, or a library that only probes for it.

A library that probes has another way for today's version, and often takes the answer for the version of much else. It
must get the truth.
"""

from __future__ import annotations

import functools
import opcode
import os
import sys
from types import FrameType

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ast

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# With these, the name stands in the caller's code. hasattr, getattr and find_spec are calls.
_USES = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_NAME", "IMPORT_FROM")


def caller() -> FrameType:
    """The innermost frame that belongs neither to the import system nor to the drop-in."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(
        ("importlib", "_frozen_importlib", "fusedops.dropin", "fusedops._wrapping")
    ):
        frame = frame.f_back
    return frame


def is_library(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    installed = "site-packages" in file or "dist-packages" in file or file.startswith((_STANDARD_LIBRARY, "<frozen"))
    return installed or str(frame.f_globals.get("__name__")).startswith("fusedops.")


def operations(frame: FrameType) -> list[str]:
    """The instruction that the frame is running, and the next."""
    names = (opcode.opname[code] for code in frame.f_code.co_code[frame.f_lasti :: 2][:16])
    return [name for name in names if name not in ("CACHE", "EXTENDED_ARG")][:2]


def guarded_lines(tree: ast.AST, fallbacks: bool = False) -> frozenset[int]:
    """The lines that are tried, by `try` or by `suppress`, in their own function. `fallbacks` adds `except` blocks."""
    import ast

    lines: set[int] = set()

    def visit(node: ast.AST, guarded: bool) -> None:
        if guarded and hasattr(node, "lineno"):
            lines.add(node.lineno)
        catches = bool(getattr(node, "handlers", None)) or any(
            "'suppress'" in ast.dump(item) for item in getattr(node, "items", ())
        )
        inherited = guarded and not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))
        for child in ast.iter_child_nodes(node):
            visit(
                child,
                inherited
                or (catches and child in getattr(node, "body", ()))
                or (fallbacks and isinstance(child, ast.ExceptHandler)),
            )

    visit(tree, False)
    return frozenset(lines)


@functools.lru_cache(maxsize=None)
def _guarded_lines_of(file: str) -> frozenset[int]:
    import ast

    try:
        with open(file, "rb") as stream:
            return guarded_lines(ast.parse(stream.read()))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return frozenset()


def is_guarded(frame: FrameType) -> bool:
    """Whether the frame would catch an error. It reads the frame's file, and imports."""
    return frame.f_lineno in _guarded_lines_of(frame.f_code.co_filename)


def is_trying(frame: FrameType) -> bool:
    return is_library(frame) and is_guarded(frame)


def is_asking(frame: FrameType) -> bool:
    """Whether this is a library that looks the name up by its text."""
    return is_library(frame) and operations(frame)[0] not in _USES


def is_probing(frame: FrameType) -> bool:
    return is_asking(frame) or is_trying(frame)
