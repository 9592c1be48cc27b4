"""Recognises a method by a digest of its syntax, which is the same on every Python and under any formatting."""

from __future__ import annotations

import ast
import hashlib
from pathlib import Path
from typing import Any, Iterator

# A decorator is not part of the function that it wraps, and recognition.py looks at the function that really runs.
_UNIMPORTANT = ("ctx", "kind", "type_comment", "annotation", "returns", "decorator_list")


def _read_table() -> dict[tuple[str, str], str]:
    lines = Path(__file__).with_name("known.txt").read_text(encoding="utf-8").splitlines()
    rows = (line.split() for line in lines if line and not line.startswith("#"))
    return {(name, found): form for name, found, form, *_ in rows}


KNOWN = _read_table()  # For the name and digest of a method or function, its form.
NAMES = {name for name, _ in KNOWN}


def is_for_training(form: str) -> bool:
    return form.startswith(("discriminator.", "training."))


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and type(node.value).__name__ in ("Str", "Constant")


def _spelled(node: Any) -> str:
    """Like `ast.dump`, without what differs between versions of Python."""
    if isinstance(node, list):
        return f"[{','.join(_spelled(item) for item in node if not _is_docstring(item))}]"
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


def digest(definition: ast.AST) -> str:
    return hashlib.sha256(_spelled(definition).encode()).hexdigest()[:16]


def definitions(tree: Any) -> Iterator[tuple[str, ast.FunctionDef]]:
    """A module's functions and methods whose names are in the table."""
    for node in tree.body:
        members, prefix = (node.body, f"{node.name}.") if isinstance(node, ast.ClassDef) else ([node], "")
        for member in members:
            if isinstance(member, ast.FunctionDef) and prefix + member.name in NAMES:
                yield prefix + member.name, member
