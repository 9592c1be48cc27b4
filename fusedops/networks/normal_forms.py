"""Reduces a layer's method to what it does, so that two spellings of it get the same digest.

The normal form has each branch and, on each path, the calls in their order and the result. Local names and temporaries
leave no trace in it, nor do assertions about shapes. Any other expression is kept whole, with the number of calls
before it, since a call may change a tensor in place. Nothing is rearranged, so any change of the maths shows.
"""

from __future__ import annotations

import ast
import re
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from fusedops.networks import digests

_MOST_STATEMENTS = 5000  # Over all paths. The known layers have under a tenth of that.
_LONGEST_VALUE = 10_000  # Characters. Each `x = x * x` doubles them.
_METADATA = {"shape", "ndim", "dtype", "float16", "float32"}
_CONSTANTS = ("Constant", "Num", "Str", "Bytes", "NameConstant")
# Where `view` works it gives what `reshape` does, and where it does not, the first check meets the author's error.
_SYNONYMS = {"view": "reshape"}
# An argument, the module's weight or the result of a call. A comparison, say, would have another dtype than they do.
_TENSOR = r"(the input|(?!self\b)\w+|self\.weight|#\d+)"
_CAST = re.compile(
    rf"float\(\)|type_as\(0={_TENSOR}\)|(to|type)\((0|dtype)=({_TENSOR}\.dtype|global torch\.float(32)?)\)"
)


class Unsupported(Exception):
    """The method has syntax, such as a loop, that no known layer has."""


class _Value(NamedTuple):
    text: str
    is_constant: bool = False
    constant: object = None
    is_extra: bool = False  # It is the default of a parameter that the known versions lack.


class Passed(NamedTuple):
    """An argument of a call of one of the module's children."""

    child: str
    place: int | str  # Its position or keyword.
    is_extra: bool  # Then the normal form leaves it out, which is right only if it is the child's default too.
    constant: object


class NormalForm(NamedTuple):
    digest: str
    passed: frozenset[Passed]


def _constant(value: object, is_extra: bool = False) -> _Value:
    return _Value(repr(value), True, value, is_extra)


def is_constant(node: ast.AST) -> bool:
    return type(node).__name__ in _CONSTANTS


def _is_harmless(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return getattr(node.func, "id", None) in ("int", "len")
    return type(node).__name__ != "NamedExpr"


def _is_about_shapes(statement: ast.stmt) -> bool:
    """A check that reads no tensor's values has one outcome for a signature, which the first comparison meets."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        call = statement.value
        within = (node for node in ast.walk(call) if node is not call)
        return getattr(call.func, "attr", None) == "assert_shape" and all(map(_is_harmless, within))
    if not isinstance(statement, ast.Assert):
        return False
    nodes = list(ast.walk(statement.test))
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    items = [node.value for node in nodes if isinstance(node, ast.Subscript)]
    reads_metadata = attributes <= _METADATA and all(isinstance(item, ast.Attribute) for item in items)
    return reads_metadata and all(map(_is_harmless, nodes))


def _only_defines(definition: ast.ClassDef) -> bool:
    """Whether making the class runs none of the author's code."""
    methods = [node for node in definition.body if isinstance(node, ast.FunctionDef)]
    if methods != definition.body or definition.bases or definition.keywords or definition.decorator_list:
        return False
    in_headings = (node for method in methods for node in ast.walk(method.args))
    return not any(method.decorator_list for method in methods) and ast.Call not in map(type, in_headings)


def _is_module(text: str) -> bool:
    """Perhaps. A cast of a module converts it in place."""
    return text.startswith(("self", "global ")) and text not in ("self.weight", "self.bias", "self.kernel")


def flags_of(definition: ast.FunctionDef) -> Iterator[str]:
    """The attributes that it tests, as in `if self.square`."""
    for node in ast.walk(definition):
        if isinstance(node, (ast.If, ast.IfExp)):
            is_negated = isinstance(node.test, ast.UnaryOp) and isinstance(node.test.op, ast.Not)
            test = getattr(node.test, "operand", None) if is_negated else node.test
            if isinstance(test, ast.Attribute) and getattr(test.value, "id", None) == "self":
                yield test.attr


class _Path:
    """One way through the method, as far as it has been followed."""

    def __init__(self, names: dict[str, _Value], decided: dict[str, bool], passed: set[Passed], calls: int = 0) -> None:
        self.names, self.decided, self.passed, self.calls = names, decided, passed, calls
        self.is_float32 = False  # Every tensor is, so a cast to that, or to another's dtype, does nothing.
        self.events: list[str] = []  # Since the last branch.

    def taking(self, test: str, outcome: bool) -> _Path:
        branch = _Path(dict(self.names), {**self.decided, test: outcome}, self.passed, self.calls)
        branch.is_float32 = self.is_float32
        return branch

    def event(self, text: str) -> _Value:
        self.events.append(text)
        self.calls += 1
        return _Value(f"#{self.calls}")

    def truth(self, test: ast.expr) -> tuple[bool | None, str, bool]:
        """Its outcome if that is known, what is tested, and whether that is negated."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            outcome, text, is_negated = self.truth(test.operand)
            return None if outcome is None else not outcome, text, not is_negated
        value = self.value(test)
        return bool(value.constant) if value.is_constant else self.decided.get(value.text), value.text, False

    def value(self, node: Any) -> _Value:
        node = node.value if type(node).__name__ == "Index" else node  # Python 3.9 dropped this node, and ExtSlice.
        if is_constant(node):
            return _constant(ast.literal_eval(node))
        if isinstance(node, ast.Name):
            return self.names.get(node.id, _Value(f"global {node.id}"))
        if isinstance(node, ast.Attribute):
            return _Value(f"{self.value(node.value).text}.{_SYNONYMS.get(node.attr, node.attr)}")
        if isinstance(node, ast.Call):
            return self._call(node)
        if isinstance(node, ast.IfExp):
            outcome, text, is_negated = self.truth(node.test)
            if outcome is not None:
                return self.value(node.body if outcome else node.orelse)
            return _Value(f"If({text},{is_negated},{self._perhaps(node.body)},{self._perhaps(node.orelse)})")
        if isinstance(node, ast.BoolOp):
            return _Value(f"{type(node.op).__name__}({','.join(map(self._perhaps, node.values))})@{self.calls}")
        if isinstance(node, ast.Compare) and len(node.ops) == 1:
            return self._comparison(self.value(node.left), node.ops[0], self.value(node.comparators[0]))
        return self._operation(node)

    def _perhaps(self, node: ast.expr) -> str:
        """For an operand that may not be evaluated. Its calls must not pass for ones that always happen."""
        start = len(self.events)
        text = self.value(node).text
        self.events[start:] = [f"perhaps {event}" for event in self.events[start:]]
        return text

    def _comparison(self, left: _Value, operator: ast.cmpop, right: _Value) -> _Value:
        if left.is_constant and right.text == "None" and isinstance(operator, (ast.Is, ast.IsNot)):
            return _constant((left.constant is None) == isinstance(operator, ast.Is))
        return _Value(f"{type(operator).__name__}({left.text},{right.text})@{self.calls}")

    def _operation(self, node: Any) -> _Value:
        kind = type(node).__name__
        if kind in ("ExtSlice", "Tuple", "List"):
            kind, parts = kind.replace("ExtSlice", "Tuple"), getattr(node, "dims", None) or node.elts
        elif kind == "BinOp":
            kind, parts = type(node.op).__name__, [node.left, node.right]
        elif kind == "UnaryOp":
            kind, parts = type(node.op).__name__, [node.operand]
        elif kind == "Subscript":
            parts = [node.value, node.slice]
        elif kind == "Slice":
            parts = [node.lower, node.upper, node.step]
        elif kind == "JoinedStr":
            parts = node.values
        elif kind == "FormattedValue":
            parts = [node.value]
        else:
            raise Unsupported
        texts = ["" if part is None else self.value(part).text for part in parts]
        return _Value(f"{kind}({','.join(texts)})@{self.calls}")

    def _call(self, node: ast.Call) -> _Value:
        function = self.value(node.func).text
        given: dict[int | str, _Value] = dict(enumerate(map(self.value, node.args)))
        if sum(keyword.arg is None for keyword in node.keywords) > 1:
            raise Unsupported
        given.update({keyword.arg or "**": self.value(keyword.value) for keyword in node.keywords})
        owner, _, child = function.partition(".")
        if owner == "self" and child.isidentifier():
            self.passed.update(Passed(child, place, each.is_extra, each.constant) for place, each in given.items())
            given = {place: each for place, each in given.items() if not each.is_extra}
        arguments = ",".join(f"{place}={each.text}" for place, each in given.items())
        operand, _, name = function.rpartition(".")
        if self.is_float32 and not _is_module(operand) and _CAST.fullmatch(f"{name}({arguments})"):
            return _Value(operand)
        return self.event(f"{function}({arguments})")

    def assign(self, target: ast.expr, value: _Value) -> None:
        if len(value.text) > _LONGEST_VALUE:
            raise Unsupported
        if isinstance(target, ast.Name):
            self.names[target.id] = value
        elif isinstance(target, (ast.Tuple, ast.List)):
            for index, item in enumerate(target.elts):
                self.assign(item, _Value(f"item {index} of {len(target.elts)}({value.text})"))
        else:
            raise Unsupported

    def execute(self, statement: ast.stmt) -> None:
        if isinstance(statement, ast.Assign):
            value = self.value(statement.value)
            for target in statement.targets:
                self.assign(target, value)
        elif isinstance(statement, ast.AnnAssign) and statement.value:
            self.assign(statement.target, self.value(statement.value))
        elif isinstance(statement, ast.Expr):
            self.value(statement.value)
        elif isinstance(statement, ast.ClassDef) and _only_defines(statement):
            self.names[statement.name] = _Value(f"class {digests.digest(statement)}")
        elif not isinstance(statement, ast.Pass):
            raise Unsupported


class _Leave(ast.stmt):
    """Stands after the body of a `with`."""


class _Reader:
    def __init__(self) -> None:
        self._statements = 0

    def rest(self, path: _Path, statements: Sequence[ast.stmt]) -> str:
        """All that may happen from here to the method's end."""
        for index, statement in enumerate(statements, 1):
            self._statements += 1
            if self._statements > _MOST_STATEMENTS:
                raise Unsupported
            if isinstance(statement, ast.If):
                return self._branch(path, statement, statements[index:])
            if isinstance(statement, ast.With) and not any(item.optional_vars for item in statement.items):
                path.event(f"with {[path.value(item.context_expr).text for item in statement.items]}")
                return self.rest(path, [*statement.body, _Leave(), *statements[index:]])
            if isinstance(statement, (ast.Return, ast.Raise)):
                operand = statement.value if isinstance(statement, ast.Return) else statement.exc
                last = f"{type(statement).__name__} {path.value(operand).text}"
                return ";".join([*path.events, last])
            if isinstance(statement, _Leave):
                path.event("leave")
            elif not _is_about_shapes(statement):
                path.execute(statement)
        return ";".join(path.events)

    def _branch(self, path: _Path, statement: ast.If, after: Sequence[ast.stmt]) -> str:
        outcome, test, is_negated = path.truth(statement.test)
        if outcome is not None:
            return self.rest(path, [*(statement.body if outcome else statement.orelse), *after])
        bodies = (statement.orelse, statement.body) if is_negated else (statement.body, statement.orelse)
        if_so, if_not = (
            self.rest(path.taking(test, side), [*body, *after]) for side, body in zip((True, False), bodies)
        )
        return ";".join([*path.events, if_so if if_so == if_not else f"if {test}{{{if_so}}}{{{if_not}}}"])


def of(
    definition: ast.FunctionDef, extras: Mapping[str, object], flags: Mapping[str, bool], is_float32: bool = False
) -> NormalForm:
    """Of a call that leaves `extras` at those defaults, on a module whose attributes are as `flags` says. With
    `is_float32`, of one whose tensors all have that dtype."""
    arguments = definition.args
    names = [parameter.arg for parameter in arguments.args]
    has_others = any(getattr(arguments, kind, None) for kind in ("vararg", "kwonlyargs", "posonlyargs"))
    if has_others or names[:1] != ["self"] or len(names) < 2:
        raise Unsupported
    # Known methods give a layer its input by position, so that parameter's name does not matter.
    values = {name: _Value(name if name != names[1] else "the input") for name in names}
    values.update({name: _constant(default, is_extra=True) for name, default in extras.items()})
    defaults = dict(zip(reversed(names), map(digests.digest, reversed(arguments.defaults))))
    heading = [(values[name].text, defaults.get(name)) for name in names if name not in extras]
    if arguments.kwarg:
        values[arguments.kwarg.arg] = _Value("the other options")
        heading.append(("**", None))
    path = _Path(values, {f"self.{name}": value for name, value in flags.items()}, set())
    path.is_float32 = is_float32
    body = _Reader().rest(path, definition.body)
    return NormalForm(digests.of_text(f"{heading}{body}"), frozenset(path.passed))
