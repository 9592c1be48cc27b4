"""Finds, by reading a checkout's Python and never running it, the extensions that it would compile."""

from __future__ import annotations

import ast
import os
from pathlib import Path
from typing import NamedTuple

from fusedops import prebuilt
from fusedops.dropin import provider  # noqa: F401 - It registers itself.
from fusedops.dropin.sources import find_extension
from fusedops.prebuilt import installed, loader_calls

_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cu")


class Request(NamedTuple):
    name: str  # "?" if it is computed at run time.
    sources: list[Path]
    file: Path
    line: int


def _text(node: ast.AST) -> str | None:
    value = getattr(node, "s" if type(node).__name__ == "Str" else "value", None)  # Python 3.7 has Str.
    return value if isinstance(value, str) else None


def _strings(node: ast.AST, assignments: dict[str, list[ast.expr]], seen: set[str]) -> list[str]:
    """The literals in an expression and in whatever its variables were assigned."""
    found = []
    for child in ast.walk(node):
        if isinstance(child, ast.Name) and child.id not in seen:
            seen.add(child.id)
            found += [text for value in assignments.get(child.id, ()) for text in _strings(value, assignments, seen)]
        found += filter(None, [_text(child)])
    return found


def _locate(name: str, file: Path, root: Path) -> Path:
    places = [file.parent / name, file.parent / "src" / name, root / name, file.parent / Path(name).name]
    return next((place for place in places if os.path.isfile(place)), places[0])


def requests_in(tree: ast.AST, file: Path, root: Path) -> list[Request]:
    assignments: dict[str, list[ast.expr]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            assignments.setdefault(node.targets[0].id, []).append(node.value)

    requests = []
    for call in loader_calls.calls_in(tree, also=("CUDAExtension", "CppExtension")):
        given = {**dict(zip(("name", "sources"), call.args)), **{word.arg or "": word.value for word in call.keywords}}
        named = given.get("name") or given.get("module_name")
        names = _strings(named, assignments, set()) if named and (_text(named) or isinstance(named, ast.Name)) else []
        literals = _strings(given["sources"], assignments, set()) if "sources" in given else []
        sources = [_locate(text, file, root) for text in dict.fromkeys(literals) if text.endswith(_SOURCE_SUFFIXES)]
        if names or sources:  # With neither, it is a loader that passes on someone else's request.
            requests.append(Request(names[0] if len(names) == 1 else "?", sources, file, call.lineno))
    return requests


def verdict(request: Request) -> tuple[str, list[str]]:
    """Whether fusedops serves the request ("served", "not served" or "MODIFIED"), and notes on why not."""
    extension, listed = find_extension(request.name), request.sources
    if extension is not None and not listed:  # The list is computed at run time; the files are usually alongside.
        listed = [path for path in (request.file.with_name(name) for name in extension.sources) if path.is_file()]
    wanted = prebuilt.Request(request.name, listed)
    answer, built = prebuilt.ask(wanted), installed.answer(wanted)
    answer = built if isinstance(built, prebuilt.Offer) and not isinstance(answer, prebuilt.Offer) else answer
    if isinstance(answer, prebuilt.Offer):
        return "served", list(answer.notes)
    if answer is None:
        return "not served", [*(built.reasons if isinstance(built, prebuilt.Refusal) else ()), installed.ADVICE]
    return "MODIFIED", [*answer.reasons, answer.advice]
