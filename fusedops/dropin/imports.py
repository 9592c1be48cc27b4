"""Runs a callback on a module just after it is imported, without importing it ourselves."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable, Sequence

    Callback = Callable[[ModuleType], None]


class _NotifyingLoader:
    """Stands in for a module's loader until the module runs, and leaves no trace in it."""

    def __init__(self, spec: ModuleSpec, callback: Callback) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._callback(module)


class _Watcher:
    def __init__(self) -> None:
        self.callbacks: dict[str, Callback] = {}

    def callback_for(self, name: str) -> Callback | None:
        return self.callbacks.get(name) or self.callbacks.get(name.rpartition(".")[2])

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        callback = self.callback_for(name)
        if callback is None:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _NotifyingLoader(spec, callback)  # type: ignore[assignment]
                return spec
        return None


_watcher = _Watcher()


def watch(callbacks: dict[str, Callback]) -> None:
    """Call back for each matching module, imported already or later. A name without dots matches in any package.

    A callback may see one module more than once.
    """
    _watcher.callbacks.update(callbacks)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    for name, module in list(sys.modules.items()):
        callback = _watcher.callback_for(name)
        if callback is not None and module is not None:
            callback(module)
