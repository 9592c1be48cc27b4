"""Puts the rows of removed.txt back into their libraries.

A name is supplied only when the library's own look-up has failed, and an argument only if the function's signature
lacks it, so no version number is consulted.
"""

from __future__ import annotations

import functools
import importlib
import sys
from types import FunctionType, ModuleType
from typing import Any, Callable, Sequence

from fusedops._wrapping import transparent
from fusedops.dropin import imports
from fusedops.dropin.repairs import callers
from fusedops.dropin.repairs.removed import Row

_MISSING = object()
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # Bits of a class's __flags__.


def _value(row: Row | None) -> Any:
    """What the row maps to, or _MISSING if the caller is to get the library's own error."""
    if row is None or callers.is_probing(callers.caller()):
        return _MISSING
    try:
        return importlib.import_module(row.module) if row.is_module else row.resolve()
    except (ImportError, AttributeError):
        return _MISSING


class _Member:
    """A removed method or property. It defines no __set__, so an instance's own attribute wins."""

    def __init__(self, row: Row) -> None:
        self._row = row

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        value = _value(self._row)
        if value is _MISSING:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._row.path.rpartition('.')[2]!r}")
        return value.__get__(instance, owner) if isinstance(value, (FunctionType, property)) else value


class _Twin:
    """Wraps one of NumPy's dispatchers. Libraries key their __array_function__ tables by it, so the two are equal."""

    def __init__(self, call: Callable[..., Any], original: Any) -> None:
        self._call, self._original = call, original

    @transparent
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> str:
        return str(self._original.__name__)


def takes(function: Any, argument: str) -> bool:
    import inspect

    return argument in inspect.signature(function).parameters


def is_stub(function: Any) -> bool:
    """torch keeps some removed functions only to raise an error. They live in this module, or call into it."""
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    return any(str(name).endswith("_linalg_utils") for name in (getattr(function, "__module__", None), *names))


def _with_argument(original: Any, row: Row) -> Any:
    name = row.argument
    if row in getattr(original, "_fusedops_rows", ()) or takes(original, name):
        return original

    @transparent
    def call(*args: Any, **kwargs: Any) -> Any:
        if name in kwargs and not callers.is_trying(callers.caller()):
            value = kwargs.pop(name)
            if row.now.endswith("="):
                kwargs[row.now[:-1]] = value
            elif row.now != "ignored":
                return row.resolve()(original, value, *args, **kwargs)
        return original(*args, **kwargs)

    wrapper: Any = functools.update_wrapper(
        call if isinstance(original, FunctionType) else _Twin(call, original), original
    )
    wrapper._fusedops_rows = (*getattr(original, "_fusedops_rows", ()), row)
    wrapper.__module__ = row.module  # Where pickle will look for it.
    return wrapper


def _in_place_of_stub(stub: Any, row: Row) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return (stub if callers.is_trying(callers.caller()) else row.resolve())(*args, **kwargs)

    call.__module__, call.__name__, call.__qualname__ = row.module, row.path.rpartition(".")[2], row.path
    return call


def _restore_in_place(module: ModuleType, row: Row) -> None:
    """For every row but a plain name of the module. Only the module's dict is read, which imports nothing."""
    first, _, name = row.path.partition(".")
    owner: Any = vars(module).get(first)
    if owner is None:
        return
    if not isinstance(owner, type):
        owner, name = module, first
    elif not owner.__flags__ & _HEAP_TYPE or owner.__flags__ & _IMMUTABLE_TYPE:
        return
    name = name or "__init__"
    if row.argument:
        original = getattr(owner, name)
        wrapper = _with_argument(original, row)
        if wrapper is not original:
            setattr(owner, name, wrapper)
    elif row.is_stub:
        if is_stub(getattr(owner, name, None)):
            setattr(owner, name, _in_place_of_stub(getattr(owner, name), row))
    elif not any(name in vars(base) for base in owner.__mro__):
        setattr(owner, name, _Member(row))


def _names(module: str, rows: Sequence[Row]) -> dict[str, Row]:
    """The rows that are attributes of this module, its removed submodules among them."""
    names = {row.module.rpartition(".")[2]: row for row in rows if row.is_module and row.module != module}
    return {**names, **{row.old: row for row in rows if row.old.isidentifier() and not row.is_module}}


def _restore(name: str, rows: Sequence[Row], module: ModuleType) -> None:
    if module.__name__ != name:  # Another package's submodule with the same last parts.
        return
    names = _names(name, rows)
    in_place = [row for row in rows if not row.old.isidentifier()]
    own_lookup = vars(module).get("__getattr__")

    def put(wanted: Sequence[Row]) -> None:
        for row in wanted:
            imports.attempt(f"the repair {row.repair!r}", _restore_in_place, module, row)

    @transparent
    def lookup(attribute: str) -> Any:
        # The table comes first, because some libraries warn before they raise.
        value = _value(names.get(attribute))
        if value is not _MISSING:
            return value
        if own_lookup is None:
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        value = own_lookup(attribute)
        waiting = [row for row in in_place if row.path == attribute]
        if waiting:  # scikit-image imports a function when it is first asked for.
            setattr(module, attribute, value)
            put(waiting)
        return vars(module).get(attribute, value)

    put(in_place)
    is_needed = not names.keys() <= vars(module).keys() or (own_lookup and in_place)
    if is_needed and getattr(own_lookup, "__module__", None) != __name__:
        vars(module)["__getattr__"] = lookup


def _lend(row: Row, names: dict[str, Row], module: ModuleType) -> None:
    """Fill the stand-in for a removed module. It leaves sys.modules when it is used, so that later probes fail."""
    if callers.is_trying(callers.caller()):
        raise imports.not_found(row.module)
    parent, _, child = row.module.rpartition(".")

    def lookup(attribute: str) -> Any:
        value = _MISSING
        if not attribute.startswith("__"):
            if sys.modules.get(row.module) is module:
                del sys.modules[row.module]
            if parent in sys.modules and vars(sys.modules[parent]).get(child) is module:
                delattr(sys.modules[parent], child)
            whole = row._replace(old=attribute, now=f"{row.now}:{attribute}") if row.now != "rows" else None
            value = _value(names.get(attribute, whole))
        elif attribute == "__all__":
            value = list(names) if row.now == "rows" else [name for name in dir(row.resolve()) if name[0] != "_"]
        if value is _MISSING:
            raise AttributeError(f"module {row.module!r} has no attribute {attribute!r}")
        return value

    vars(module)["__getattr__"] = lookup


def _supply(row: Row, names: dict[str, Row], name: str) -> Any:
    frame = callers.caller()
    if name != row.module or callers.is_asking(frame):
        return None
    # A plain `import pkg_resources` wants the whole package, which can be installed.
    if "." not in name and callers.operations(frame) != ["IMPORT_NAME", "IMPORT_FROM"]:
        return None
    return imports.stand_in(name, functools.partial(_lend, row, names))


def start(rows: Sequence[Row]) -> None:
    by_module: dict[str, list[Row]] = {}
    for row in rows:
        by_module.setdefault(row.module.rpartition(".")[0] if row.is_module else row.module, []).append(row)
    for row in rows:
        if row.is_module:
            names = _names(row.module, by_module.get(row.module, ()))
            imports.supply(row.module, functools.partial(_supply, row, names))
    for name, own in by_module.items():
        if name:
            imports.after(name, functools.partial(_restore, name, own))
