"""Finds where a Python file uses a name or an argument that the installed libraries no longer have."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import io
import logging
import warnings
from types import ModuleType
from typing import Any, Iterator

from fusedops.dropin.repairs import removed, restoring
from fusedops.dropin.repairs.removed import Row

_LIBRARIES = {row.module.partition(".")[0] for row in removed.ROWS}
_BY_NAME = {
    row.module if row.is_module else f"{row.module}.{row.path}": row for row in removed.ROWS if not row.argument
}
# A method is known only by its name, so a name as common as `A` is left out.
_MEMBERS = {row.path.partition(".")[2]: row for row in _BY_NAME.values() if len(row.path.partition(".")[2]) > 1}
_ARGUMENTS = [row for row in removed.ROWS if row.argument]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """What a library says as it is imported, such as that torch finds no CUDA, is no part of the report."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


@functools.lru_cache(maxsize=None)
def _look_up(dotted: str) -> tuple[Any, str]:
    """The object, and the shortest start of the name that does not exist. Both are empty if that cannot be told."""
    parent, _, name = dotted.rpartition(".")
    owner, missing = _look_up(parent) if parent else (None, "")
    if parent and not issubclass(type(owner), (ModuleType, type)):
        return None, missing
    with _quietly():
        try:
            if parent and hasattr(owner, name):
                return getattr(owner, name), ""
            return (None, dotted) if isinstance(owner, type) else (importlib.import_module(dotted), "")
        except Exception as error:  # A broken library is for `fusedops doctor` to explain.
            return None, dotted if isinstance(error, ModuleNotFoundError) and error.name == dotted else ""


def _is_gone(row: Row) -> bool:
    """A library that is not installed counts as the release that pip would install."""
    found, missing = _look_up(row.module if row.is_module else f"{row.module}.{row.path}")
    if found is None:
        return bool(missing)
    if row.argument:
        try:
            return not restoring.takes(found, row.argument)
        except ValueError:  # A compiled function may have no signature.
            return True
    return row.is_stub and restoring.is_stub(found)


def _aliases(nodes: list[ast.AST]) -> dict[str, str]:
    """What each imported name stands for. A name that is also a variable somewhere in the file is left out."""
    aliases, variables = {}, set()
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                aliases[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom):
            aliases.update({a.asname or a.name: f"{'.' * node.level}{node.module}.{a.name}" for a in node.names})
        elif isinstance(node, ast.arg):
            variables.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            variables.add(node.id)
    return {name: meaning for name, meaning in aliases.items() if name not in variables}


def _dotted(node: ast.AST, aliases: dict[str, str]) -> str:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([aliases[node.id], *reversed(parts)]) if isinstance(node, ast.Name) and node.id in aliases else ""


def _gone(dotted: str) -> Iterator[tuple[str, Row | None]]:
    library = dotted.partition(".")[0]
    if library not in _LIBRARIES:
        return
    row, missing = _BY_NAME.get(dotted), _look_up(dotted)[1]
    if row is not None and _is_gone(row):
        yield dotted, row
    elif missing and missing != library:
        row = _BY_NAME.get(missing)
        is_unlisted = row is not None and row.now == "rows"  # The module is lent, but without this name.
        yield (dotted, None) if is_unlisted else (missing, row)


def _uses(node: ast.AST, aliases: dict[str, str], libraries: set[str]) -> Iterator[tuple[str, Row | None]]:
    rows = []
    if isinstance(node, ast.Import):
        yield from (use for alias in node.names if "." in alias.name for use in _gone(alias.name))
    elif isinstance(node, ast.ImportFrom) and not node.level:
        for alias in node.names:
            yield from _gone(f"{node.module}.{alias.name}".rstrip("*."))
    elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        yield from _gone(_dotted(node, aliases))
        if node.attr in _MEMBERS and not _dotted(node, aliases) and getattr(node.value, "id", "") != "self":
            rows = [_MEMBERS[node.attr]]
    elif isinstance(node, ast.Call) and node.keywords:
        dotted, given = _dotted(node.func, aliases), {keyword.arg for keyword in node.keywords}
        called = dotted.rpartition(".")[2] or getattr(node.func, "attr", "")
        rows = [
            row
            for row in _ARGUMENTS
            if row.argument in given
            and row.path.rpartition(".")[2] == called
            and (dotted.partition(".")[0] == row.module.partition(".")[0] if dotted else "." in row.path)
        ]
        rows = [row for row in rows if not ("." in row.path and dotted)]
    for row in rows:
        if row.module.partition(".")[0] in libraries and _is_gone(row):
            yield f"{row.module}.{row.old}", row


def removed_names(nodes: list[ast.AST]) -> list[tuple[int, str, Row | None]]:
    """The line, the name, and its row of the table if it has one."""
    aliases = _aliases(nodes)
    libraries = {meaning.partition(".")[0] for meaning in aliases.values()}
    found = {(getattr(node, "lineno", 0), name): row for node in nodes for name, row in _uses(node, aliases, libraries)}
    return [(line, name, found[line, name]) for line, name in sorted(found)]
