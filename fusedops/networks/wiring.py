"""Whether a fork's own `forward` does nothing but connect its layers, with arithmetic, as far as its syntax tells.

Such a method reads no state but its arguments and its module, and changes none. So it can run on twins, more than once
or not at all, as a known one does. trials.py looks for what syntax cannot show.
"""

from __future__ import annotations

import ast
import dis
from types import CodeType
from typing import Container, Iterator

from torch import Tensor

from fusedops.networks.normal_forms import is_constant

# The kinds of node, as every Python from 3.7 names them. Operators and contexts are always allowed.
_STATEMENTS = "Assign AnnAssign AugAssign Expr If For With Return Assert Raise Pass Break Continue"
_EXPRESSIONS = "Name Attribute Subscript Call BinOp UnaryOp BoolOp Compare IfExp List Tuple Dict Starred ListComp"
_PARTS = "Constant Num Str NameConstant Ellipsis Index Slice ExtSlice JoinedStr FormattedValue comprehension withitem"
_SYNTAX = {*_STATEMENTS.split(), *_EXPRESSIONS.split(), *_PARTS.split()}
_OPERATORS = (ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.expr_context)

_COLLECTIONS = {"dict", "list", "tuple"}
_TYPE_TESTS = {"isinstance", "type"}
_BUILTINS = {"enumerate", "getattr", "len", "max", "min", "range", "reversed", "zip", "ValueError"}
_BUILTINS |= _COLLECTIONS | _TYPE_TESTS
# Functions of torch, and methods of a tensor, that change no argument and draw nothing.
_ARITHMETIC = {"abs", "add", "clamp", "div", "lerp", "mean", "mul", "sigmoid", "sub", "sum", "tanh", "where"}
_ARITHMETIC |= {"chunk", "flip", "roll", "split", "unbind"}
_RESAMPLING = "adaptive_avg_pool2d", "avg_pool2d", "interpolate", "pad"
_FROM_MODULES = {
    "misc.assert_shape",
    "random.randint",  # A call that reaches it fails its trial.
    "torch.autograd.profiler.record_function",
    *(f"torch.{name}" for name in (*_ARITHMETIC, "cat", "float16", "float32", "ones_like", "stack", "zeros_like")),
    *(f"{module}.{name}" for module in ("F", "nn.functional", "torch.nn.functional") for name in _RESAMPLING),
}
# Any other attribute of an argument might change it, draw random numbers, or differ for a copy.
_OF_VALUES = {*dir(Tensor), *dir(list), *dir(dict), *dir(str)}
_HARMLESS = _ARITHMETIC | {"dim", "dtype", "ndim", "shape", "size", "float", "to", "type", "type_as", "format"}
_HARMLESS |= {"clone", "expand", "narrow", "permute", "repeat", "reshape", "squeeze", "unsqueeze", "view"}


class RandomChoice(Exception):
    pass


class NoRandom:
    """Stands for the module `random`. A call that is computed again would choose again."""

    def __getattr__(self, name: str) -> object:
        raise RandomChoice(f"it calls random.{name}")


def _dotted(node: ast.AST) -> str:
    """Such as "self.input", or with "?" first if it does not begin with a name."""
    return f"{_dotted(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "?")


def _is_call_of(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and _dotted(node.func) == name


def _with_fresh_values(target: ast.AST, value: ast.AST) -> Iterator[ast.AST]:
    """The targets of an assignment that get a constant, or an object that it makes."""
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        is_aligned = not any(isinstance(item, ast.Starred) for item in (*target.elts, *value.elts))
        for pair in zip(target.elts, value.elts) if is_aligned else ():
            yield from _with_fresh_values(*pair)
    elif is_constant(value) or isinstance(value, (ast.List, ast.ListComp, ast.Dict, ast.BinOp)):
        yield target


def _keeps_it_fresh(node: ast.AugAssign | ast.For | ast.comprehension) -> bool:
    return isinstance(node, ast.AugAssign) or _is_call_of(node.iter, "range")


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_read(inner)


def _has_plain_heading(definition: ast.FunctionDef) -> bool:
    """A default that is no constant may hold state."""
    arguments = definition.args
    return not arguments.kwonlyargs and all(is_constant(getattr(each, "operand", each)) for each in arguments.defaults)


def _names_collections(node: ast.AST) -> bool:
    return all(_dotted(item) in _COLLECTIONS for item in getattr(node, "elts", [node]))


def _tests_for_collections(node: ast.AST) -> Iterator[ast.AST]:
    """The `isinstance` or `type` in such a test. Any other might tell a twin or a lazy tensor from the real thing."""
    if isinstance(node, ast.Call) and _is_call_of(node, "isinstance") and all(map(_names_collections, node.args[1:])):
        yield node.func
    if isinstance(node, ast.Compare) and isinstance(node.left, ast.Call) and _is_call_of(node.left, "type"):
        yield from [node.left.func] if all(map(_names_collections, node.comparators)) else []


class _Method:
    def __init__(self, definition: ast.FunctionDef, module_globals: Container[str]) -> None:
        self._builtins = {name for name in _BUILTINS if name not in module_globals}
        nodes = list(ast.walk(definition))
        parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
        stores = {node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        functions = {node.name for node in nodes[1:] if isinstance(node, ast.FunctionDef)}
        # A name may be local to an inner function or a comprehension, and global outside that.
        module = compile(ast.Module([definition], []), "<network>", "exec")
        self._locals = (parameters | functions | {name.id for name in stores}) - set(_globals_read(module))
        self._type_tests = {test for node in nodes for test in _tests_for_collections(node)}
        for node in nodes:
            if isinstance(node, ast.Assign):
                stores.difference_update(*(_with_fresh_values(target, node.value) for target in node.targets))
            elif isinstance(node, (ast.AugAssign, ast.For, ast.comprehension)) and _keeps_it_fresh(node):
                stores.discard(node.target)
        # These begin as an object of the method's own, so changing one in place changes nothing else.
        self._own = self._locals - parameters - functions - {name.id for name in stores}

    def _is_plain_read(self, node: ast.Name | ast.Attribute) -> bool:
        path = _dotted(node)
        root, *attributes = path.split(".")
        if path in _TYPE_TESTS and path not in self._locals and node not in self._type_tests:
            return False
        if root != "?" and root not in self._locals:
            return path in self._builtins or path in _FROM_MODULES
        if root in self._own and attributes in (["append"], ["extend"]):
            return True
        beyond_module = attributes[1:] if root == "self" else attributes
        is_public = not any(name.startswith("_") for name in attributes)
        return is_public and all(name in _HARMLESS or name not in _OF_VALUES for name in beyond_module)

    def _is_plain(self, node: ast.AST) -> bool:
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            return isinstance(node, ast.Subscript) and _dotted(node.value) in self._own
        if isinstance(node, ast.Name) and node.id == "self":
            return isinstance(node.ctx, ast.Load)
        if isinstance(node, ast.FunctionDef):
            parameters = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
            return _has_plain_heading(node) and not node.decorator_list and "self" not in (node.name, *parameters)
        if isinstance(node, ast.Compare):  # Whether two tensors are one object may differ from call to call.
            pairs = zip(node.ops, node.comparators)
            return all(is_constant(right) for op, right in pairs if isinstance(op, (ast.Is, ast.IsNot)))
        if isinstance(node, ast.keyword):
            return node.arg != "out"
        if isinstance(node, (ast.Name, ast.Attribute)):
            return self._is_plain_read(node)
        if isinstance(node, ast.AugAssign):
            return _dotted(node.target) in self._own
        if isinstance(node, ast.Call) and _is_call_of(node, "getattr"):  # A twin would miss what a default hides.
            return len(node.args) == 2 and _dotted(node.args[0]).partition(".")[0] == "self"
        return type(node).__name__ in _SYNTAX or isinstance(node, _OPERATORS)

    def odd_lines(self, node: ast.AST, line: int) -> Iterator[int]:
        line = getattr(node, "lineno", line)
        if not self._is_plain(node):
            yield line
        while isinstance(node, ast.Attribute):  # The whole path has been judged.
            node = node.value
            if not isinstance(node, (ast.Attribute, ast.Name)):
                yield from self.odd_lines(node, line)
                return
        for child in node.body if isinstance(node, ast.FunctionDef) else ast.iter_child_nodes(node):
            if child is not getattr(node, "annotation", None):
                yield from self.odd_lines(child, line)


def first_odd_line(definition: ast.FunctionDef, module_globals: Container[str]) -> int | None:
    """The first that may do more than connect layers, if there is one."""
    if not _has_plain_heading(definition) or [each.arg for each in definition.args.args[:1]] != ["self"]:
        return definition.lineno
    method = _Method(definition, module_globals)
    return min((line for each in definition.body for line in method.odd_lines(each, each.lineno)), default=None)
