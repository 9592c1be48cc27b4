"""Recognises a method by a digest of its syntax, which is the same on every Python and under any formatting."""

from __future__ import annotations

import ast
import hashlib
from typing import Any

# A decorator is not part of the function that it wraps, and definitions.py looks at the function that really runs.
_UNIMPORTANT = ("ctx", "kind", "type_comment", "annotation", "returns", "decorator_list")


def is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and type(node.value).__name__ in ("Str", "Constant")


def _spelled(node: Any) -> str:
    """Like `ast.dump`, without what differs between versions of Python."""
    if isinstance(node, list):
        return f"[{','.join(_spelled(item) for item in node if not is_docstring(item))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    kind, fields = type(node).__name__, [(name, getattr(node, name, None)) for name in node._fields]
    if kind in ("Constant", "Num", "Str", "Bytes", "NameConstant", "Index", "Ellipsis"):
        return _spelled(fields[0][1] if fields else ...)
    if kind == "ExtSlice":
        kind, fields = "Tuple", [("elts", fields[0][1])]
    kept = (
        f"{name}={_spelled(value)}" for name, value in fields if value not in (None, []) and name not in _UNIMPORTANT
    )
    return f"{kind}({','.join(kept)})"


def of_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def digest(definition: ast.AST) -> str:
    return of_text(_spelled(definition))
