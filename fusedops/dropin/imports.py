"""Runs callbacks just before or after a module is imported, without importing it ourselves.

Python holds its global import lock while it asks a finder, and detects no deadlock on that lock. So nothing here, and
no supplier, may import a module from within `find_spec`. Callbacks and loaders run outside that lock.
"""

from __future__ import annotations

import sys

from fusedops._log import warn
from fusedops._wrapping import transparent

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable, Sequence

    Callback = Callable[[ModuleType], object]
    Reviewer = Callable[[ModuleSpec], ModuleSpec]
    Supplier = Callable[[str], "ModuleSpec | None"]
else:
    ModuleSpec = type(sys.__spec__)  # Importing importlib would slow the start of every process.

# All are keyed by the last parts of a module's name, since repositories are also vendored as subpackages.
_before: dict[str, list[Callback]] = {}
_after: dict[str, list[Callback]] = {}
_suppliers: dict[str, list[Supplier]] = {}
_reviewers: dict[str, list[Reviewer]] = {}
_last_parts: set[str] = set()  # Turns nearly every import away with one look-up.


def attempt(what: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that the program did not ask for. If it raises, warn once about `what` and return None."""
    try:
        return function(*arguments)
    except Exception as error:
        warn(f"fusedops goes on without {what}, which failed ({type(error).__name__}: {error}).", subject=what)
        return None


def _notify(callback: Callback, module: ModuleType) -> None:
    attempt(f"its hook on {getattr(module, '__name__', module)}", callback, module)


def _matching(table: dict[str, list[Any]], name: str) -> list[Any]:
    return [entry for ending, entries in list(table.items()) if ends_with(name, ending) for entry in entries]


def ends_with(name: str, ending: str) -> bool:
    return name == ending or name.endswith("." + ending)


class _PassingLoader:
    """Stands in for a module's loader until the module runs, and leaves no trace in it."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def _step_aside(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader


class _NotifyingLoader(_PassingLoader):
    @transparent
    def exec_module(self, module: ModuleType) -> None:
        self._step_aside(module)
        for callback in _matching(_before, self._spec.name):
            _notify(callback, module)
        self._loader.exec_module(module)
        for callback in _matching(_after, self._spec.name):
            _notify(callback, module)


class _FillingLoader:
    def __init__(self, fill: Callback) -> None:
        self.exec_module = fill

    def create_module(self, spec: ModuleSpec) -> None:
        return None


def stand_in(name: str, fill: Callback) -> ModuleSpec:
    """What a supplier returns. `fill` gets an empty module; it may import, and may raise ModuleNotFoundError."""
    return ModuleSpec(name, _FillingLoader(fill))  # type: ignore[arg-type]


class _RescuingLoader(_PassingLoader):
    """Fills the module with a stand-in if its own loader raises ImportError, as one built for another torch does."""

    def __init__(self, spec: ModuleSpec, fill: Callback) -> None:
        super().__init__(spec)
        self._fill = fill
        self._error: ImportError | None = None

    def create_module(self, spec: ModuleSpec) -> Any:
        try:
            return self._loader.create_module(spec)
        except ImportError as error:
            self._error = error
            return None

    @transparent
    def exec_module(self, module: ModuleType) -> None:
        self._step_aside(module)
        try:
            if self._error:
                raise self._error
            self._loader.exec_module(module)
        except ImportError as error:
            try:
                self._fill(module)
            except ImportError:
                raise error from None
            warn(f"{self._spec.origin} does not import ({error}). fusedops stands in for it. Uninstall or rebuild it.")


def rescued(spec: ModuleSpec, fill: Callback) -> ModuleSpec:
    """What a reviewer returns for a real module that gives way to `fill` if it fails to import."""
    if hasattr(spec.loader, "exec_module"):
        spec.loader = _RescuingLoader(spec, fill)  # type: ignore[assignment]
    return spec


class _ExplainingLoader(_PassingLoader):
    def __init__(self, spec: ModuleSpec, sentence: str) -> None:
        super().__init__(spec)
        self._sentence = sentence

    @transparent
    def exec_module(self, module: ModuleType) -> None:
        self._step_aside(module)
        try:
            self._loader.exec_module(module)
        except Exception as error:
            add_sentence(error, self._sentence)
            raise


def add_sentence(error: Exception, sentence: str) -> None:
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]}\n{sentence}",)
        if isinstance(error, ImportError):
            error.msg = error.args[0]


def explained(spec: ModuleSpec, sentence: str) -> ModuleSpec:
    """What a reviewer returns for a module whose failure to import is to gain a sentence."""
    if hasattr(spec.loader, "exec_module"):
        spec.loader = _ExplainingLoader(spec, sentence)  # type: ignore[assignment]
    return spec


def not_found(name: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(f"No module named {name!r}", name=name)


class _Watcher:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.rpartition(".")[2] not in _last_parts:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                for reviewer in _matching(_reviewers, name):
                    spec = attempt(f"its look at {name}", reviewer, spec) or spec
                if hasattr(spec.loader, "exec_module") and (_matching(_before, name) or _matching(_after, name)):
                    spec.loader = _NotifyingLoader(spec)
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


def _when_complete(module: ModuleType, callback: Callback) -> None:
    """Call back now or, if the module is half imported, when importlib clears the `_initializing` of its spec."""
    spec: Any = object.__getattribute__(module, "__dict__").get("__spec__")  # Does not wake a lazy module.
    if getattr(spec, "_initializing", False):

        class Waiting(type(spec)):  # type: ignore[misc]
            def __setattr__(self, name: str, value: object) -> None:
                super().__setattr__(name, value)
                if name == "_initializing" and not value and spec.name in sys.modules:
                    _notify(callback, module)

        spec.__class__ = Waiting
    if not getattr(spec, "_initializing", False):  # Asked again, since another thread may have just finished.
        _notify(callback, module)


def before(ending: str, callback: Callback) -> None:
    """Also calls back for what is imported, or being imported, already."""
    _register(_before, ending, callback)
    for module in imported(ending):
        _notify(callback, module)


def after(ending: str, callback: Callback) -> None:
    """The callback never sees a half-imported module. It sees those imported already, so may see one twice."""
    _register(_after, ending, callback)
    for module in imported(ending):
        attempt(f"its hook on {ending}", _when_complete, module, callback)


def supply(ending: str, supplier: Supplier) -> None:
    """Ask `supplier` for a module that nothing else can find, so that a real one always wins."""
    _register(_suppliers, ending, supplier)


def review(ending: str, reviewer: Reviewer) -> None:
    """Show `reviewer` the spec that another finder has found. It returns the spec to use."""
    _register(_reviewers, ending, reviewer)
