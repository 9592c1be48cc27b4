"""Whether a fork's own `forward` does nothing but connect its layers, as far as its syntax tells.

Such a method reads no state but its arguments and its module, and changes none. So it can run on twins, more than once
or not at all, as a known one does. trials.py looks for what syntax cannot show.
"""

from __future__ import annotations

import ast
from typing import Container, Iterator

from torch import Tensor

from fusedops.networks.normal_forms import is_constant

# The kinds of node, as every Python from 3.7 names them. Operators and contexts are always allowed.
_STATEMENTS = "Assign AnnAssign AugAssign Expr If For With Return Assert Raise Pass Break Continue"
_EXPRESSIONS = "Name Attribute Subscript Call BinOp UnaryOp BoolOp Compare IfExp List Tuple Starred ListComp JoinedStr"
_PARTS = "Constant Num Str NameConstant Ellipsis Index Slice ExtSlice FormattedValue comprehension keyword withitem"
_SYNTAX = {*_STATEMENTS.split(), *_EXPRESSIONS.split(), *_PARTS.split()}
_OPERATORS = (ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.expr_context)

_BUILTINS = {"enumerate", "getattr", "len", "list", "max", "min", "range", "reversed", "zip", "ValueError"}
_FROM_MODULES = {
    "misc.assert_shape",
    "random.randint",  # A call that reaches it fails its trial.
    "torch.autograd.profiler.record_function",
    "torch.cat",
    "torch.float32",
    "torch.stack",
    "torch.unbind",
}
# Any other attribute of an argument might change it, draw random numbers, or differ for a copy.
_OF_VALUES = {*dir(Tensor), *dir(list), *dir(dict), *dir(str)}
_HARMLESS = {"dim", "dtype", "ndim", "shape", "size", "float", "to"}
_HARMLESS |= {"expand", "narrow", "repeat", "reshape", "unbind", "unsqueeze", "view"}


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
    """The targets of an assignment that get a constant or a new list."""
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        is_aligned = not any(isinstance(item, ast.Starred) for item in (*target.elts, *value.elts))
        for pair in zip(target.elts, value.elts) if is_aligned else ():
            yield from _with_fresh_values(*pair)
    elif is_constant(value) or isinstance(value, ast.List):
        yield target


def _keeps_it_fresh(node: ast.AugAssign | ast.For | ast.comprehension) -> bool:
    return isinstance(node, ast.AugAssign) or _is_call_of(node.iter, "range")


class _Method:
    def __init__(self, definition: ast.FunctionDef, module_globals: Container[str]) -> None:
        self._builtins = {name for name in _BUILTINS if name not in module_globals}
        nodes = list(ast.walk(definition))
        parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
        stores = {node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        self._locals = parameters | {name.id for name in stores}
        for node in nodes:
            if isinstance(node, ast.Assign):
                stores.difference_update(*(_with_fresh_values(target, node.value) for target in node.targets))
            elif isinstance(node, (ast.AugAssign, ast.For, ast.comprehension)) and _keeps_it_fresh(node):
                stores.discard(node.target)
        # These begin as a number or a list of the method's own, so changing one in place changes nothing else.
        self._own = self._locals - parameters - {name.id for name in stores}

    def _is_plain_read(self, node: ast.Name | ast.Attribute) -> bool:
        path = _dotted(node)
        root, *attributes = path.split(".")
        if root != "?" and root not in self._locals:
            return path in self._builtins or path in _FROM_MODULES
        if root in self._own and attributes == ["append"]:
            return True
        beyond_module = attributes[1:] if root == "self" else attributes
        is_public = not any(name.startswith("_") for name in attributes)
        return is_public and all(name in _HARMLESS or name not in _OF_VALUES for name in beyond_module)

    def _is_plain(self, node: ast.AST) -> bool:
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            return False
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
        for child in ast.iter_child_nodes(node):
            if child is not getattr(node, "annotation", None):
                yield from self.odd_lines(child, line)


def first_odd_line(definition: ast.FunctionDef, module_globals: Container[str]) -> int | None:
    """The first that may do more than connect layers, if there is one."""
    arguments = definition.args
    has_plain_defaults = all(is_constant(getattr(default, "operand", default)) for default in arguments.defaults)
    if arguments.kwonlyargs or not has_plain_defaults or [each.arg for each in arguments.args[:1]] != ["self"]:
        return definition.lineno
    method = _Method(definition, module_globals)
    return min((line for each in definition.body for line in method.odd_lines(each, each.lineno)), default=None)
