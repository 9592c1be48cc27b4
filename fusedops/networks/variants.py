"""A fork's layer that does what a known one does, provided that the options which the fork has added are not used."""

from __future__ import annotations

import ast
import contextlib
import itertools
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from torch import nn

from fusedops.networks import normal_forms
from fusedops.networks.normal_forms import NormalForm

_MOST_FLAGS = 3  # Each is tried three ways.


def _is_same(value: object, constant: object) -> bool:
    return type(value) is type(constant) and value == constant


class Variant(NamedTuple):
    form: NormalForm
    parameters: list[str]  # Without `self`.
    extras: Mapping[str, object]  # The parameters that the known versions lack, with their defaults.
    flags: Mapping[str, bool]  # The attributes that the known versions do not test, and what they must be.
    needs_float32: bool  # It has casts, which do nothing only if all of a call's tensors have that dtype.

    def extra_in_use(self, arguments: Mapping[str, object]) -> str | None:
        defaults = self.extras.items()
        return next((name for name, default in defaults if not _is_same(arguments.get(name, default), default)), None)

    def for_step(self, arguments: Sequence[Any], options: dict[str, Any]) -> tuple[tuple[Any], dict[str, Any]] | None:
        """The call as a known version would take it. None if it uses an extra."""
        named = {**dict(zip(self.parameters, arguments)), **options}
        if self.extra_in_use(named):
            return None
        first = named.pop(self.parameters[0])
        return (first,), {name: value for name, value in named.items() if name not in self.extras}

    def obstacle(self, attributes: Mapping[str, object], children: Mapping[str, Variant | None]) -> str | None:
        """Why a module with these attributes and children does not compute as the known version does."""
        for name, wanted in self.flags.items():
            value = attributes.get(name, ...)
            is_layer = isinstance(value, nn.Module) and not hasattr(value, "__len__")
            if not ((is_layer or isinstance(value, (bool, int, str, type(None)))) and bool(value) == wanted):
                return f"with this `{name}` it differs from every version that fusedops knows"
        for passed in self.form.passed:
            if passed.child in children and not _arrives(passed, children[passed.child]):
                return f"it gives `{passed.child}` an argument that changes what that does"
        return None


def _arrives(passed: normal_forms.Passed, child: Variant | None) -> bool:
    """Whether an extra goes to an extra of the child's with the same default, and any other argument does not."""
    if child is None:
        return not passed.is_extra
    name = passed.place if isinstance(passed.place, str) else dict(enumerate(child.parameters)).get(passed.place, "")
    if name not in child.extras:
        return not passed.is_extra
    return passed.is_extra and _is_same(passed.constant, child.extras[name])


def readings(definition: ast.FunctionDef, words: Sequence[str], keeps_dtype: bool = False) -> Iterator[Variant]:
    """Each way to take the method for one whose only optional parameters and flags are `words`, the simplest first."""
    parameters = [parameter.arg for parameter in definition.args.args]
    extras = {
        name: ast.literal_eval(default)
        for name, default in zip(reversed(parameters[2:]), reversed(definition.args.defaults))
        if name not in words and normal_forms.is_constant(default)
    }
    # A signature has no private attribute, so a change of one would go unseen.
    tested = set(normal_forms.flags_of(definition)) - (set(words) - set(parameters))
    names = sorted(name for name in tested if not name.startswith("_"))
    for values in itertools.product((None, True, False), repeat=min(len(names), _MOST_FLAGS)):
        flags = {name: value for name, value in zip(names, values) if value is not None}
        with contextlib.suppress(normal_forms.Unsupported):
            for is_float32 in (False, True) if keeps_dtype else (False,):
                form = normal_forms.of(definition, extras, flags, is_float32)
                yield Variant(form, parameters[1:], extras, flags, is_float32)
