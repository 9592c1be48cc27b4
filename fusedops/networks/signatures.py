"""Everything but its tensors' values and addresses that a call of a known method depends on.

This runs for some sixty modules before every replay, while the GPU waits. So it only collects. Whether the call can be
accelerated is decided once for each signature, in plans.py.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from fusedops._compat import function_modes, newer_switches, tf32_switches
from fusedops.networks import callees, recognition
from fusedops.ops import modulated_conv2d

# NumPy's scalars join these as they are met.
_PLAIN = {bool, int, float, str, type(None)}
_OWN_WAYS = {"__getattr__", "__getattribute__", "__getitem__", "__iter__", "__len__", "_call_impl"}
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
    for base in kind.__mro__:
        is_torchs = base is object or base.__module__.startswith("torch.nn.modules.")
        if not is_torchs and not (read.isdisjoint(vars(base)) and _OWN_WAYS.isdisjoint(vars(base))):
            return None
    return form


class _Walk:
    def __init__(self) -> None:
        self.structure: list[Any] = []
        self.numbers: list[Any] = []
        self.tensors: list[Tensor] = []
        self.methods: dict[type, Any] = {}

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

    def add_module(self, module: nn.Module, method: Any) -> str | None:
        """Its tensors come in the order of `plans._layout`. Returns any reason to run the call as written."""
        kind, state = type(module), vars(module)
        if self.methods.get(kind) is not method:
            if form_of_method(method, kind) is None:
                return UNKNOWN_LAYER
            self.methods[kind] = method
        read = _settings_among(tuple(state))
        self.structure += kind, read
        numbers = self.numbers
        for value in read(state):
            if type(value) in _PLAIN:
                numbers.append(value)
            elif isinstance(value, Tensor):  # As in DataParallel's replicas, and in hypernetworks.
                numbers.append(Tensor)
                self.tensors.append(value)
            else:
                numbers.append(frozen(value))
        for table in (state["_parameters"], state["_buffers"]):
            self.structure += table
            for name, tensor in table.items():
                if tensor is None:
                    self.structure += None, name
                else:
                    self.tensors.append(tensor)
        for name, child in state["_modules"].items():
            self.structure.append(name)
            if child is not None:
                obstacle = HAS_HOOK if recognition.is_observed(child) else self.add_module(child, type(child).forward)
                if obstacle:
                    return obstacle
        self.structure.append(...)  # The end of its children.
        return None


def is_trained(module: nn.Module) -> bool:
    """Whether any of its tensors needs a gradient. `parameters()` would take several times as long."""
    states = [vars(module)]
    for state in states:
        attributes = state.values() if Tensor in map(type, state.values()) else ()
        for value in (*state["_parameters"].values(), *state["_buffers"].values(), *attributes):
            if isinstance(value, Tensor) and value.requires_grad:
                return True
        states += [vars(child) for child in state["_modules"].values() if child is not None]
    return False


def of_call(function: Any, module: nn.Module | None, given: Any) -> tuple[Signature, list[Tensor]] | str:
    """The signature and the call's inputs, which are the tensors in `given` and then the module's. Or the reason why
    it runs as written."""
    walk = _Walk()
    walk.add_argument(given)
    obstacle = None if module is None else walk.add_module(module, function)
    if obstacle:
        return obstacle
    authors = [method for method in walk.methods.values() if not method.__module__.startswith("torch.")]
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
        *walk.methods.values(),
        *walk.structure,
    )
    return Signature(structure, tuple(walk.numbers)), inputs
