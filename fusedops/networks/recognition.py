"""Whether a function may be accelerated, by its code, the classes of its layers, and all that those call.

A run asks about the live modules of each call. `fusedops scan` asks the same about classes that it makes from source.
"""

from __future__ import annotations

import functools
import inspect
import operator
from types import FunctionType
from typing import Any, Iterable, Mapping, Sequence

from torch import nn

from fusedops._compat import TORCH_VERSION
from fusedops._settings import why_not_accelerated
from fusedops.networks import callees, catalogue, definitions, families, torch_layers
from fusedops.networks.methods import Method
from fusedops.networks.state import keep, learned
from fusedops.networks.steps import AsWritten
from fusedops.networks.torch_layers import CONVOLUTION_HELPER

CONTAINER = Method("Module.forward", {}, label="torch.Module")
SEQUENCE = Method("Sequential.forward", {}, label="torch.Sequential")
_OF_TORCH: dict[object, Method] = {
    nn.Module.forward: CONTAINER,
    nn.ModuleList.forward: CONTAINER,
    nn.Sequential.forward: SEQUENCE,
}
_OWN_WAYS = {"__getattr__", "__getattribute__", "__getitem__", "__iter__", "__len__", "_call_impl"}

_HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}", ()) for name in _HOOK_TABLES]
# With one of these attributes, calling a module does more than run its class's `forward`.
HOOKS = (*_HOOK_TABLES, "forward", CONVOLUTION_HELPER, "_compiled_call_impl")
HAS_HOOK = AsWritten("one of its layers has a hook, or a `forward` of its own")


def candidates(kind: type, module_globals: Mapping[str, object]) -> list[str]:
    """Those of the class's own methods that are known, or that its file's signs suggest are versions of known ones."""
    suggested = families.suggested_by(kind.__name__, module_globals)
    names = {row.name for family in suggested for row in catalogue.load().families[family].methods}
    return [
        name for name, own in vars(kind).items() if f"{kind.__name__}.{name}" in names or definitions.method_of(own)
    ]


def switched_off(is_training: bool) -> str | None:
    if is_training and TORCH_VERSION < (2, 0):
        return "training is accelerated only from torch 2.0"
    return why_not_accelerated(is_training)


@functools.lru_cache(maxsize=256)
def _authors_classes(bases: tuple[type, ...]) -> list[Mapping[str, object]]:
    """A live view of the attributes of each."""
    return [vars(base) for base in bases if base is not object and not base.__module__.startswith("torch.nn.modules.")]


def helpers_of(forward: FunctionType, kind: type) -> dict[str, FunctionType] | None:
    """The class's methods that a fork's own `forward` reaches. None if one does more than connect layers, or if this
    `forward` is not a fork's."""
    method = definitions.method_of(forward)
    if method is None or not method.is_fork:
        return None
    classes, helpers = _authors_classes(kind.__mro__), {}
    names = list(callees.attributes_read(forward.__code__))
    for name in names:
        if name not in helpers and any(name in own for own in classes):
            helper = helpers[name] = inspect.getattr_static(kind, name)
            if type(helper) is not FunctionType or not definitions.only_connects(helper):
                return None
            names += callees.attributes_read(helper.__code__)
    return helpers


def method_of_layer(forward: Any, kind: type) -> Method | None:
    """None also if the class has a property, or the like, where the method reads an attribute."""
    method = _OF_TORCH.get(forward) or torch_layers.METHODS.get(forward) or definitions.method_of(forward)
    if method is None:
        return None
    bare = definitions.unwrapped(forward)
    read = callees.attributes_read(bare.__code__).difference(helpers_of(bare, kind) or ())
    for own in _authors_classes(kind.__mro__):
        if not (read.isdisjoint(own) and _OWN_WAYS.isdisjoint(own)):
            return None
    return method


_ways = operator.attrgetter("forward", "__call__", "__mro__")


class Recognised:
    """Lets the next call with the same classes skip most of the work, which a layer's call could not afford."""

    def __init__(self, called: callees.Callees, kinds: Sequence[type[nn.Module]], helpers: Iterable[str]) -> None:
        self.callees, self._kinds, self._helpers = called, kinds, list(helpers)
        self._attributes = [own for kind in kinds for own in _authors_classes(kind.__mro__)]
        self._seen = self._present()

    def _present(self) -> list[object]:
        # While each class has the same bases, these are the live views of the same attributes.
        present = [*map(_ways, self._kinds), *map(tuple, self._attributes), getattr(nn.Conv2d, CONVOLUTION_HELPER)]
        for name in self._helpers:
            present += [own.get(name) for own in self._attributes]
        return present

    def still_holds(self) -> bool:
        return self._present() == self._seen and self.callees.are_unchanged()


def recognise(function: FunctionType, kinds: Sequence[type[nn.Module]]) -> callees.Callees | AsWritten:
    """For a method, `kinds` has the class of its module and then those of the modules within that."""
    if len(kinds) > 1 and any(_GLOBAL_HOOKS):
        return HAS_HOOK
    distinct = (*kinds[:1], *dict.fromkeys(kinds[1:]))
    earlier = learned.recognised.get((function, distinct))
    if earlier is not None and earlier.still_holds():
        return earlier.callees
    found = _recognise(function, distinct)
    if not isinstance(found, AsWritten):
        helpers = helpers_of(function, distinct[0]) if distinct else None
        keep(learned.recognised, (function, distinct), Recognised(found, distinct, helpers or ()))
    return found


def _has_own_call(kind: type) -> bool:
    return kind.__call__ is not nn.Module.__call__


def _recognise(function: FunctionType, kinds: Sequence[type[nn.Module]]) -> callees.Callees | AsWritten:
    identity = definitions.identity_of(function)
    if any(map(_has_own_call, kinds[1:])):
        return HAS_HOOK
    if identity.method is None:
        return AsWritten(identity.reason, function)
    if kinds and not method_of_layer(function, kinds[0]):
        return AsWritten(f"{kinds[0].__name__} has a property, or a method of its own, for reading its attributes")
    own_methods = helpers_of(function, kinds[0]) if kinds else None
    authors = [function, *(own_methods or {}).values()]
    for kind in kinds[1:]:
        forward: Any = kind.forward
        helpers = [getattr(kind, CONVOLUTION_HELPER)] if issubclass(kind, nn.Conv2d) else []
        is_allowed = identity.method.has_torch_layers or forward not in torch_layers.METHODS
        if not (is_allowed and method_of_layer(forward, kind) and all(map(callees.is_of_library, helpers))):
            return AsWritten(f"its layer {kind.__name__} is unknown", definitions.unwrapped(forward))
        if forward not in _OF_TORCH:
            authors += [forward, *helpers]
    called = callees.of(tuple(authors))
    return AsWritten(called.obstacle, called.culprit) if called.obstacle else called


def are_observed(modules: Sequence[nn.Module]) -> bool:
    """For modules that are not those of a call, whose hooks the binding looks for."""
    return any(
        any(_GLOBAL_HOOKS) or _has_own_call(type(module)) or any(map(vars(module).get, HOOKS)) for module in modules
    )
