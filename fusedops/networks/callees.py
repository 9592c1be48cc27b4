"""Finds, from a method's bytecode, all that it calls and reads, and notices when the program replaces any of that.

A fused form stands in for a method's callees too, and a graph calls nothing. Neither would see such a replacement.
"""

from __future__ import annotations

import contextlib
import dis
import functools
from types import CodeType, FunctionType, ModuleType
from typing import Any, Iterable, Iterator

from fusedops.networks import digests, recognition

# Their own functions are taken as they are. The methods of extension types count as `builtins`.
_LIBRARIES = {
    "PIL",
    "builtins",
    "collections",
    "contextlib",
    "io",
    "_io",
    "math",
    "numpy",
    "random",
    "torch",
    "warnings",
}


@functools.lru_cache(maxsize=1024)
def _paths(code: CodeType) -> frozenset[tuple[str, ...]]:
    """Each global name that the code reads, or `self`, with the attributes that it then takes."""
    paths: list[list[str]] = []
    is_open = False
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and is_open:
            paths[-1].append(name)
        elif operation != "EXTENDED_ARG":
            name = name[-1] if isinstance(name, tuple) and name else name  # Python 3.13 loads two locals at once.
            is_self = ("LOAD_FAST" in operation or operation == "LOAD_DEREF") and name == "self"
            is_open = operation == "LOAD_GLOBAL" or is_self
            if is_open:
                paths.append([name])
    inner = (_paths(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(map(tuple, paths)).union(*inner)


@functools.lru_cache(maxsize=1024)
def attributes_read(code: CodeType) -> frozenset[str]:
    return frozenset(path[1] for path in _paths(code) if path[0] == "self" and len(path) > 1)


def _package(name: Any) -> str:
    return str(name).partition(".")[0]


def _home(value: Any) -> str:
    """The package whose code runs when this is called. `functools.wraps` cannot disguise that."""
    value = getattr(value, "__func__", value)
    if isinstance(value, FunctionType):
        return _package(value.__globals__.get("__name__"))
    return _package(value.__module__ if isinstance(value, type) else type(value).__module__)


def _copied(value: Any) -> Any:
    return {key: _copied(item) for key, item in value.items()} if isinstance(value, dict) else value


class Callees:
    """Of some known methods together."""

    def __init__(self, methods: Iterable[Any]) -> None:
        self.obstacle: str | None = None
        self._places: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
        self._functions: list[Any] = []
        for method in methods:
            self._follow(recognition.unwrapped(method), False)
        self._namespaces = [namespace for namespace, _ in self._places.values()]
        self._names = [name for _, name in self._places.values()]
        self._values = self._present_values()
        # A table, such as that of the activations, counts as replaced when an entry is.
        self._expected = list(map(_copied, self._values))
        self._codes = self._present_codes()

    def are_unchanged(self) -> bool:
        try:
            return self._present_values() == self._expected and self._present_codes() == self._codes
        except (RuntimeError, ValueError):  # A tensor or an array has taken the place of something.
            return False

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """For computing a call again, after the program has replaced one of them."""
        places = zip(self._namespaces, self._names, self._values, self._present_values())
        replaced = [(namespace, name, old, new) for namespace, name, old, new in places if new is not old]
        for namespace, name, old, _ in replaced:
            namespace[name] = old
        try:
            yield
        finally:
            for namespace, name, _, new in replaced:
                namespace[name] = new

    def _present_values(self) -> list[Any]:
        return list(map(dict.get, self._namespaces, self._names))

    def _present_codes(self) -> list[Any]:
        """A notebook's autoreload changes a function in place."""
        return [(id(function.__code__), id(function.__defaults__)) for function in self._functions]

    def _follow(self, function: Any, is_within_op: bool) -> None:
        if function in self._functions:
            return
        self._functions.append(function)
        is_ours = _home(function) == "fusedops"
        is_within_op = is_within_op or (not is_ours and recognition.form_of(function) == "op")
        for root, *attributes in _paths(function.__code__):
            value = function.__globals__.get(root)
            if is_ours and not (isinstance(value, ModuleType) and _package(value.__name__) in _LIBRARIES):
                continue
            if is_within_op and isinstance(value, ModuleType):
                continue  # Its wrapper's ways to find the kernels, which have digests of their own, and CPU code.
            self._resolve(function.__globals__, [root, *attributes], is_within_op)

    def _resolve(self, namespace: dict[str, Any], path: list[str], is_within_op: bool) -> None:
        name, value = path[0], namespace.get(path[0])
        is_table = isinstance(value, dict) and not name.startswith("_")
        if callable(value) or is_table or isinstance(value, ModuleType):
            self._places[id(namespace), name] = namespace, name
        if isinstance(value, ModuleType) and path[1:]:
            self._resolve(vars(value), path[1:], is_within_op)
        elif callable(value):
            callee = recognition.unwrapped(value)
            if not _is_original(callee, name, namespace, is_within_op):
                self.obstacle = f"it calls {name}, which has been edited or replaced"
            elif isinstance(callee, FunctionType) and _home(callee) not in _LIBRARIES:
                self._follow(callee, is_within_op)


def _is_original(callee: Any, name: str, namespace: dict[str, Any], is_within_op: bool) -> bool:
    """Whether this is what the author meant by that name, or one of our repairs of it."""
    home = _home(callee)
    if home == "fusedops":
        return True
    if _package(namespace.get("__name__")) in _LIBRARIES:
        return home in _LIBRARIES
    if name in digests.NAMES and not is_within_op:
        return recognition.form_of(callee) is not None and callee.__qualname__ == name
    if home in _LIBRARIES:
        return True
    if isinstance(callee, type):
        return callee.__qualname__ == name and callee.__module__ == namespace.get("__name__")
    is_there = isinstance(callee, FunctionType) and callee.__globals__ is namespace and callee.__qualname__ == name
    return is_there and recognition.is_as_defined(callee)


_found: dict[tuple[Any, ...], Callees] = {}


def of(methods: tuple[Any, ...]) -> Callees:
    """The same object for as long as nothing is replaced."""
    found = _found.get(methods)
    if found is None or not found.are_unchanged():
        if len(_found) >= 64:
            _found.clear()
        found = _found[methods] = Callees(methods)
    return found
