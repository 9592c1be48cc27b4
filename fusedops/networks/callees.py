"""Finds, from a method's bytecode, all that it calls and reads, and notices when the program replaces any of that.

A fused form stands in for a method's callees too, and a graph calls nothing. Neither would see such a replacement.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import operator
from types import CodeType, FunctionType, ModuleType
from typing import Any, Iterable, Iterator

from fusedops.networks import catalogue, definitions
from fusedops.networks.state import keep, learned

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
_code_and_defaults = operator.attrgetter("__code__", "__defaults__")


@functools.lru_cache(maxsize=1024)
def names_read(code: CodeType) -> frozenset[tuple[str, ...]]:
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
    inner = (names_read(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset(map(tuple, paths)).union(*inner)


@functools.lru_cache(maxsize=1024)
def attributes_read(code: CodeType) -> frozenset[str]:
    return frozenset(path[1] for path in names_read(code) if path[0] == "self" and len(path) > 1)


def _package(module_name: object) -> str:
    """Our plain networks count as an author's code."""
    parts = str(module_name).split(".")
    return "plain" if parts[0] == "fusedops" and parts[-1].startswith("plain") else parts[0]


def _home(value: object) -> str:
    """The package whose code runs when this is called. `functools.wraps` cannot disguise that."""
    value = getattr(value, "__func__", value)
    if isinstance(value, FunctionType):
        return _package(value.__globals__.get("__name__"))
    return _package(value.__module__ if isinstance(value, type) else type(value).__module__)


def is_of_library(function: object) -> bool:
    return _home(function) in _LIBRARIES


def _copied(value: object) -> object:
    return {key: _copied(item) for key, item in value.items()} if isinstance(value, dict) else value


class Callees:
    """Of some known methods together."""

    def __init__(self, methods: Iterable[FunctionType]) -> None:
        self.obstacle: str | None = None
        self.culprit: object = None  # The callee that `obstacle` is about.
        self._places: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
        self.functions: list[FunctionType] = []  # The methods, and all that they call apart from libraries.
        for method in methods:
            self._follow(definitions.unwrapped(method), False)
        first = definitions.method_of(self.functions[0])
        self.nested_settings = first.nested_settings if first else ()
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

    def _present_values(self) -> list[object]:
        return list(map(dict.get, self._namespaces, self._names))

    def _present_codes(self) -> list[object]:
        """A notebook's autoreload changes a function in place."""
        return list(map(_code_and_defaults, self.functions))

    def _follow(self, function: FunctionType, is_within_op: bool) -> None:
        if function in self.functions:
            return
        self.functions.append(function)
        is_ours = _home(function) == "fusedops"
        method = None if is_ours or is_of_library(function) else definitions.method_of(function)
        is_within_op = is_within_op or (method is not None and method.is_op)
        for root, *attributes in names_read(function.__code__):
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
            callee = definitions.unwrapped(value)
            if not _is_original(callee, name, namespace, is_within_op):
                self.obstacle, self.culprit = f"it calls {name}, {_fault_of(callee)}", callee
            elif isinstance(callee, FunctionType) and not is_of_library(callee):
                self._follow(callee, is_within_op)


def _is_original(callee: Any, name: str, namespace: dict[str, Any], is_within_op: bool) -> bool:
    """Whether this is what the author meant by that name, or one of our repairs of it."""
    home = _home(callee)
    if home == "fusedops":
        return True
    if _package(namespace.get("__name__")) in _LIBRARIES:
        return home in _LIBRARIES
    if name in catalogue.load().names and not is_within_op:
        return definitions.method_of(callee) is not None and callee.__qualname__ == name
    if home in _LIBRARIES:
        return True
    if isinstance(callee, type):
        return callee.__qualname__ == name and callee.__module__ == namespace.get("__name__")
    is_there = isinstance(callee, FunctionType) and callee.__globals__ is namespace and callee.__qualname__ == name
    return is_there and definitions.definition_of(callee) is not None


def _fault_of(callee: object) -> str:
    reason = definitions.identity_of(callee).reason if isinstance(callee, FunctionType) else ""
    return "which has been edited or replaced" if reason in ("", definitions.DIFFERS) else f"and {reason}"


def of(methods: tuple[FunctionType, ...]) -> Callees:
    """The same object for as long as nothing is replaced."""
    found = learned.callees.get(methods)
    return found if found is not None and found.are_unchanged() else keep(learned.callees, methods, Callees(methods))
