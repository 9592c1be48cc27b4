"""Runs callbacks just before or after a module is imported, without importing it ourselves."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable, Sequence

    # One that runs before the module may return a function to run after it, even if the import fails.
    Callback = Callable[[ModuleType], Any]
    Supplier = Callable[[str], "ModuleSpec | None"]

# All are keyed by the last parts of a module's name, since repositories are also vendored as subpackages.
_before: dict[str, list[Callback]] = {}
_after: dict[str, list[Callback]] = {}
_suppliers: dict[str, list[Supplier]] = {}
_last_parts: set[str] = set()  # Turns nearly every import away with one look-up.


def _matching(table: dict[str, list[Any]], name: str) -> list[Any]:
    return [entry for ending, entries in list(table.items()) if ends_with(name, ending) for entry in entries]


def ends_with(name: str, ending: str) -> bool:
    return name == ending or name.endswith("." + ending)


class _NotifyingLoader:
    """Stands in for a module's loader until the module runs, and leaves no trace in it."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        finishers = [callback(module) for callback in _matching(_before, self._spec.name)]
        try:
            self._loader.exec_module(module)
        finally:
            for finish in filter(None, finishers):
                finish()
        for callback in _matching(_after, self._spec.name):
            callback(module)


class _Watcher:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.rpartition(".")[2] not in _last_parts:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module") and (_matching(_before, name) or _matching(_after, name)):
                    spec.loader = _NotifyingLoader(spec)  # type: ignore[assignment]
                return spec
        return next(filter(None, (supply(name) for supply in _matching(_suppliers, name))), None)


_watcher = _Watcher()


def _register(table: dict[str, list[Any]], ending: str, entry: Any) -> None:
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _last_parts.add(ending.rpartition(".")[2])
    if entry not in table.setdefault(ending, []):
        table[ending].append(entry)


def imported(ending: str) -> list[ModuleType]:
    return [module for name, module in list(sys.modules.items()) if ends_with(name, ending) and module is not None]


def before(ending: str, callback: Callback) -> None:
    _register(_before, ending, callback)


def after(ending: str, callback: Callback) -> None:
    """Also calls back for what is imported already, so a callback may see one module more than once."""
    _register(_after, ending, callback)
    for module in imported(ending):
        callback(module)


def supply(ending: str, supplier: Supplier) -> None:
    """Ask `supplier` for a module that nothing else can find, so that a real one always wins."""
    _register(_suppliers, ending, supplier)
