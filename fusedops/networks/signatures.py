"""Everything but its tensors' values and addresses that a call of a known method depends on.

This runs for up to 150 modules before every replay, while the GPU waits. So it only collects, and leaves the loops to
`map` and `chain` where it can. Whether the call can be accelerated is decided once for each signature, in plans.py.
"""

from __future__ import annotations

import functools
import operator
from itertools import chain
from typing import Any, Callable, Mapping, NamedTuple

import torch
from torch import Tensor, nn

from fusedops._compat import function_modes, newer_switches, tf32_switches
from fusedops.networks import callees, recognition
from fusedops.ops import modulated_conv2d

# NumPy's scalars join these as they are met.
_PLAIN = {bool, int, float, str, type(None)}
_OWN_WAYS = {"__getattr__", "__getattribute__", "__getitem__", "__iter__", "__len__", "_call_impl"}
_tables = operator.itemgetter("_parameters", "_buffers", "_modules")
_describe = operator.attrgetter("__class__", "shape", "dtype", "device", "layout")

HAS_HOOK = "one of its layers has a hook, or a `forward` of its own"
UNKNOWN_LAYER = "one of its layers is unknown"


class Opaque(NamedTuple):
    """Stands for a value that a signature cannot hold."""

    kind: type


class Signature(NamedTuple):
    structure: tuple[Any, ...]  # Classes, names, shapes and torch's switches.
    numbers: tuple[Any, ...]  # The values of arguments and attributes.


def frozen(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind in (list, tuple):
        items = tuple([item if type(item) in _PLAIN else frozen(item) for item in value])
        return Opaque(kind) if Opaque in map(type, items) else items
    if kind.__module__ != "numpy" or not hasattr(value, "tobytes"):
        return Opaque(kind)
    if kind.__name__ != "ndarray":
        _PLAIN.add(kind)
        return value
    return value.shape, value.dtype.str, value.tobytes()


def switches(device: torch.device) -> tuple[Any, ...]:
    cudnn = torch.backends.cudnn
    return (
        *tf32_switches(),
        modulated_conv2d.has_tensor_cores(device, torch.float32),
        cudnn.enabled,
        cudnn.benchmark,
        cudnn.deterministic,
        *newer_switches(),
        torch.get_default_dtype(),
    )


@functools.lru_cache(maxsize=256)
def public_among(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if not name.startswith("_"))


@functools.lru_cache(maxsize=256)
def _settings_among(names: tuple[str, ...]) -> Callable[[Any], tuple[Any, ...]]:
    return operator.itemgetter("training", *public_among(names))  # With one name, it would not return a tuple.


def form_of_method(method: Any, kind: type) -> str | None:
    """None also if the module's class has a property, or the like, where the method reads an attribute."""
    if method in (nn.Module.forward, nn.ModuleList.forward, nn.Sequential.forward):
        form: str | None = "sequence" if method is nn.Sequential.forward else "container"
    else:
        form = recognition.form_of(method)
    if form is None:
        return None
    read = callees.attributes_read(recognition.unwrapped(method).__code__)
    for own in _authors_classes(kind.__mro__):
        if not (read.isdisjoint(own) and _OWN_WAYS.isdisjoint(own)):
            return None
    return form


@functools.lru_cache(maxsize=256)
def _authors_classes(bases: tuple[type, ...]) -> list[Mapping[str, Any]]:
    """A live view of the attributes of each."""
    return [vars(base) for base in bases if base is not object and not base.__module__.startswith("torch.nn.modules.")]


def _in_order(network: nn.Module) -> list[nn.Module | None]:
    """Each module and then its children. Unlike `modules()`, it repeats a shared one, and is ten times as quick."""
    places: list[nn.Module | None] = []
    pending: list[nn.Module | None] = [network]
    while pending:
        module = pending.pop()
        places.append(module)
        if module is not None and module._modules:
            pending += [*module._modules.values()][::-1]
    return places


class _Walk:
    def __init__(self) -> None:
        self.structure: list[Any] = []
        self.numbers: list[Any] = []
        self.tensors: list[Tensor] = []
        self.methods: list[Any] = []

    def add_argument(self, value: Any) -> None:
        self.structure.append(type(value))
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif type(value) in (list, tuple, dict):
            self.structure.append(tuple(value) if type(value) is dict else len(value))
            for item in value.values() if type(value) is dict else value:
                self.add_argument(item)
        else:
            self.numbers.append(frozen(value))

    def add_modules(self, network: nn.Module, method: Any) -> str | None:
        """Their tensors come in the order of `plans._layout`. Returns any reason to run the call as written."""
        places = _in_order(network)
        modules = [module for module in places if module is not None]
        if recognition.are_observed(modules[1:]):
            return HAS_HOOK
        kinds: list[Any] = list(map(type, modules))
        methods = [(method, kinds[0]), *((kind.forward, kind) for kind in dict.fromkeys(kinds[1:]))]
        if not all(form_of_method(forward, kind) for forward, kind in methods):
            return UNKNOWN_LAYER
        self.methods = [forward for forward, _ in methods]

        states = list(map(vars, modules))
        readers = list(map(_settings_among, map(tuple, states)))
        tables = list(chain.from_iterable(map(_tables, states)))
        self.structure += chain(map(type, places), readers, map(len, tables), *tables)
        numbers, held = self.numbers, []
        for read, state in zip(readers, states):
            values = read(state)
            if not _PLAIN.issuperset(map(type, values)):
                # DataParallel's replicas and hypernetworks keep tensors as attributes.
                held += [value for value in values if isinstance(value, Tensor)]
                values = tuple([Tensor if isinstance(value, Tensor) else frozen(value) for value in values])
            numbers += values
            held += state["_parameters"].values()
            held += state["_buffers"].values()
        self.structure += map(type, held)  # Some may be None.
        self.tensors += [tensor for tensor in held if tensor is not None]
        return None


def is_trained(network: nn.Module) -> bool:
    """Whether any of its parameters needs a gradient. DataParallel's replicas have none, and are taken to need one."""
    parameters = (p for module in _in_order(network) if module is not None for p in module._parameters.values())
    return "_is_replica" in vars(network) or any(p is not None and p.requires_grad for p in parameters)


def of_call(function: Any, module: nn.Module | None, given: Any) -> tuple[Signature, list[Tensor]] | str:
    """The signature and the call's inputs, which are the tensors in `given` and then the module's. Or the reason why
    it runs as written."""
    walk = _Walk()
    walk.add_argument(given)
    obstacle = None if module is None else walk.add_modules(module, function)
    if obstacle:
        return obstacle
    authors = [method for method in walk.methods if not method.__module__.startswith("torch.")]
    called = callees.of((function, *authors))
    if called.obstacle:
        return called.obstacle
    inputs, descriptions = walk.tensors, tuple(map(_describe, walk.tensors))
    needs_grad = tuple([tensor.requires_grad for tensor in inputs]) if torch.is_grad_enabled() else ()
    tensors = descriptions, tuple(map(Tensor.stride, inputs)), needs_grad if any(needs_grad) else ()
    structure = (
        called,
        *tensors,
        switches(inputs[0].device),
        len(function_modes()),
        *walk.methods,
        *walk.structure,
    )
    return Signature(structure, tuple(walk.numbers)), inputs
