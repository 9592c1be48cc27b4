"""Finds a function's definition in its module's source, and from that its row in a family's table.

A function is known if its code is what that source compiles to, and the definition or its normal form has a known
digest. So a method that was replaced at run time is as unknown as one that was edited.
"""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, Iterator, NamedTuple

from fusedops._compat import CAN_RECORD_OPS
from fusedops.networks import catalogue, digests, families, variants, wiring
from fusedops.networks.methods import Method
from fusedops.networks.state import learned, scope
from fusedops.networks.variants import Variant

# The defaults of a function that was made from its source without running any of that, as `fusedops scan` does.
NOT_EVALUATED = (object(),)
DIFFERS = "it differs from every version that fusedops knows"


class Identity(NamedTuple):
    code: CodeType
    defaults: tuple[object, ...] | None
    method: Method | None
    reason: str  # Why it has no method.
    variant: Variant | None  # For a method whose row has spellings.


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from (constant, *_codes(constant))


def _first_line(node: ast.FunctionDef) -> int:
    return node.decorator_list[0].lineno if node.decorator_list else node.lineno


@functools.lru_cache(maxsize=32)
def compiled(source: str) -> tuple[ast.Module, dict[CodeType, ast.FunctionDef | None]]:
    """The syntax, and all the code in it. Each has its definition, unless it is a lambda or the like."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has given them already.
        try:
            tree = ast.parse(source)
            module = compile(tree, "<network>", "exec", dont_inherit=True)
        except (SyntaxError, ValueError):  # The file has been edited since it was imported.
            return ast.parse(""), {}
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    by_place = {(node.name, _first_line(node)): node for node in nodes}
    return tree, {code: by_place.get((code.co_name, code.co_firstlineno)) for code in _codes(module)}


def source_of(names: dict[str, Any], file: str) -> str:
    """Of the module that has these globals."""
    for family in catalogue.load().families.values():
        source = family.source_of(names)
        if source:
            return source
    linecache.checkcache(file)
    return "".join(linecache.getlines(file, names))


def _file_of(function: FunctionType) -> str:
    is_outline = function.__defaults__ is NOT_EVALUATED
    return str(function.__globals__["__file__"]) if is_outline else function.__code__.co_filename


def definition_of(function: FunctionType) -> ast.FunctionDef | None:
    """None unless the function's code is still that of its source."""
    _, definitions = compiled(source_of(function.__globals__, _file_of(function)))
    return definitions.get(function.__code__)


def is_ours(function: object) -> bool:
    """Whether it is one of patching.py's wrappers. The program's own `functools.wraps` copies the mark to another."""
    return getattr(function, "_fusedops_entry", None) is function


def unwrapped(function: Any) -> Any:
    """Without our wrapper, and without a decorator that a family knows to be harmless."""
    if type(function) is not FunctionType:
        return function
    if is_ours(function):
        function = vars(function)["__wrapped__"]
    return function.__closure__[0].cell_contents if function.__qualname__ in catalogue.load().decorators else function


def _has_its_defaults(function: FunctionType, node: ast.FunctionDef) -> bool:
    """For a definition with a known digest, whose defaults are plain numbers such as `np.sqrt(2)`."""
    if function.__defaults__ is NOT_EVALUATED:
        return True
    written = [compile(ast.Expression(default), "<network>", "eval") for default in node.args.defaults]
    return repr([eval(code, function.__globals__) for code in written]) == repr(list(function.__defaults__ or ()))


def look_up(name: str, node: ast.FunctionDef) -> tuple[Method | None, Variant | None]:
    """`name` is the function's qualified one."""
    for row in catalogue.load().with_spellings:
        if row.spellings and row.name == name:
            for variant in variants.readings(node, row.spellings.words, row.spellings.keeps_dtype):
                if variant.form.digest in row.spellings.normal_forms:
                    return row, variant
    return catalogue.load().methods.get((name, digests.digest(node))), None


def _as_a_fork(function: FunctionType, node: ast.FunctionDef) -> tuple[Method | None, str]:
    """A family that builds on another has that one's signs too, and comes later."""
    suggested = families.suggested_by("", function.__globals__)
    rows = [catalogue.load().for_forks.get((family, function.__qualname__)) for family in reversed(suggested)]
    row = next(filter(None, rows), None)
    if row is None or not CAN_RECORD_OPS:  # Its trial needs a tape's recorder.
        return None, DIFFERS
    line = wiring.first_odd_line(node, function.__globals__)
    return (row, "") if line is None else (None, f"{DIFFERS}, and its line {line} does more than connect its layers")


@functools.lru_cache(maxsize=256)
def _only_connects(function: FunctionType, _: CodeType) -> bool:
    node = definition_of(function)
    if node is None or node.decorator_list or function.__closure__:
        return False
    return wiring.first_odd_line(node, function.__globals__) is None


def only_connects(helper: FunctionType) -> bool:
    """For a method that a fork's own `forward` calls. A notebook's autoreload changes its code in place."""
    return _only_connects(helper, helper.__code__)


def _identify(function: FunctionType) -> tuple[Method | None, str, Variant | None]:
    node = definition_of(function)
    method, variant = (None, None) if node is None else look_up(function.__qualname__, node)
    if node is not None and method is None:
        method, reason = _as_a_fork(function, node)
        if method is None:
            return None, reason, None
    if node is None or method is None or not _has_its_defaults(function, node):
        return None, DIFFERS, None
    folder = Path(_file_of(function)).parent
    if method.is_op and scope.has_changed_kernels(folder):
        return None, f"the kernels' sources in {folder} have been changed", None
    return method, "", variant


def identity_of(function: FunctionType) -> Identity:
    found = learned.identities.get(function)
    if found is None or found.code is not function.__code__ or found.defaults is not function.__defaults__:
        found = learned.identities[function] = Identity(function.__code__, function.__defaults__, *_identify(function))
    return found


def method_of(function: object) -> Method | None:
    """The row of the function's own code, whatever it calls."""
    bare = unwrapped(function)
    if type(bare) is not FunctionType or bare.__qualname__ not in catalogue.load().names:
        return None
    return identity_of(bare).method
