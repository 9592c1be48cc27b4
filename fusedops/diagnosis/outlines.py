"""Makes a checkout's modules, classes and functions from its source, without running any of it.

The functions have their real code, and are only ever read. What a statement would have to compute is left out.
"""

from __future__ import annotations

import ast
import importlib
import sys
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Iterator, Sequence

from torch import nn

from fusedops.networks import catalogue, definitions, families

# Python would call these of its own accord.
_RUN_BY_PYTHON = ("__init_subclass__", "__getattr__", "__getattribute__", "__dir__")


def _statements(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Of an `if` or a `try`, the first branch comes last, and so wins."""
    for node in body:
        if isinstance(node, (ast.If, ast.Try)):
            yield from _statements([*node.orelse, *node.body])
        else:
            yield node


def look_up(names: dict[str, Any], path: Sequence[str]) -> Any:
    """None unless each name but the last is a module's."""
    value = names.get(path[0])
    if len(path) == 1:
        return value
    return look_up(vars(value), path[1:]) if isinstance(value, ModuleType) else None


def _path(node: ast.expr) -> list[str]:
    if isinstance(node, ast.Attribute):
        return [*_path(node.value), node.attr]
    return _path(node.func) if isinstance(node, ast.Call) else [getattr(node, "id", "")]


class Outlines:
    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}
        self._codes: dict[ast.FunctionDef, CodeType] = {}
        self.places: dict[FunctionType, tuple[Path, ast.FunctionDef]] = {}
        # For each file, its classes that the drop-in would look at.
        self.signed: dict[Path, list[type]] = {}

    def module(self, file: Path) -> ModuleType:
        """`file` may also be the folder of a package that has no `__init__.py`."""
        if file not in self._modules:
            module = self._modules[file] = ModuleType(f"checkout:{file}")
            module.__file__ = str(file)
            tree, codes = definitions.compiled(definitions.source_of(vars(module), str(file)))
            self._codes.update({node: code for code, node in codes.items() if node is not None})
            for node in _statements(tree.body):
                self._bind(node, file, vars(module))
        return self._modules[file]

    def _bind(self, node: ast.stmt, file: Path, names: dict[str, Any]) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                imported = alias.name if alias.asname else alias.name.partition(".")[0]
                self._imported(alias.name, 0, file)
                names[alias.asname or imported] = self._imported(imported, 0, file)
        elif isinstance(node, ast.ImportFrom):
            source = vars(self._imported(node.module or "", node.level, file))
            for alias in node.names:
                if alias.name == "*":
                    names.update({name: value for name, value in source.items() if not name.startswith("_")})
                elif alias.name in source:
                    names[alias.asname or alias.name] = source[alias.name]
                else:
                    dotted = ".".join(filter(None, [node.module, alias.name]))
                    names[alias.asname or alias.name] = self._imported(dotted, node.level, file)
        elif isinstance(node, ast.Assign) and isinstance(node.value, (ast.Name, ast.Attribute)):
            value = look_up(names, _path(node.value))
            names.update({target.id: value for target in node.targets if isinstance(target, ast.Name)})
        elif isinstance(node, ast.FunctionDef) and node in self._codes and node.name not in _RUN_BY_PYTHON:
            names[node.name] = self._function(node, node.name, names)
        elif isinstance(node, ast.ClassDef):
            names[node.name] = self._class(node, names)
            if families.suggested_by(node.name, names.keys() - {node.name}):
                self.signed.setdefault(file, []).append(names[node.name])

    def _imported(self, dotted: str, level: int, importer: Path) -> ModuleType:
        """A script may put any folder above it on the path. A module that is in none is taken for an empty library."""
        parts = dotted.split(".")
        if not level and parts[0] in ("torch", "fusedops"):
            if dotted.startswith(f"{families.__name__}.") and parts[-1].startswith("plain"):
                importlib.import_module(dotted)
            return sys.modules.get(dotted) or ModuleType(dotted)
        for folder in list(importer.parents)[level - 1 : level] if level else importer.parents:
            place = folder.joinpath(*parts)
            for found in filter(Path.exists, [place / "__init__.py", Path(f"{place}.py"), place]):
                module = self.module(found)
                if len(parts) > 1:
                    vars(self._imported(".".join(parts[:-1]), level, importer)).setdefault(parts[-1], module)
                return module
        return ModuleType(dotted)

    def _function(self, node: ast.FunctionDef, name: str, names: dict[str, Any]) -> FunctionType:
        code = self._codes[node]
        # A method that calls `super()` has a cell, and a closure is the only way to get one on every Python.
        cells = tuple(cell for _ in code.co_freevars for cell in (lambda: name).__closure__ or ())
        function = FunctionType(code, names, argdefs=definitions.NOT_EVALUATED, closure=cells)
        for path in map(_path, node.decorator_list):
            decorator = getattr(look_up(names, path), "__qualname__", "?")
            if not any(known.startswith(f"{decorator}.") for known in catalogue.load().decorators):
                # The decorator's own code would run, and that belongs to its module.
                function = FunctionType(
                    (lambda: None).__code__, {"__name__": getattr(names.get(path[0]), "__name__", "?")}
                )
        function.__qualname__ = name
        self.places[function] = Path(names["__file__"]), node
        return function

    def _class(self, node: ast.ClassDef, names: dict[str, Any]) -> type:
        members: dict[str, object] = {"__module__": names["__name__"]}
        for member in node.body:
            if isinstance(member, ast.FunctionDef) and member in self._codes and member.name != "__init_subclass__":
                members[member.name] = self._function(member, f"{node.name}.{member.name}", names)
            elif isinstance(member, ast.Assign):
                members.update({path[0]: None for path in map(_path, member.targets) if not path[0].startswith("__")})
        bases = [look_up(names, _path(base)) for base in node.bases]
        layers = [base for base in bases if isinstance(base, type) and issubclass(base, nn.Module)]
        return type(node.name, tuple(layers[:1]), members)
