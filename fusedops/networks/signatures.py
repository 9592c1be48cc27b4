"""Everything but its tensors' values and addresses that a call of a known method depends on.

This runs for up to 150 modules before every replay, while the GPU waits. So it only collects, and leaves the loops to
`map` and `chain` where it can. Whether the call can be accelerated is decided once for each signature, in plans.py.
"""

from __future__ import annotations

import functools
import operator
from itertools import chain
from types import FunctionType
from typing import Any, Callable, Dict, Hashable, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor, nn

from fusedops._compat import autocast_dtype, function_modes, newer_switches, tf32_switches
from fusedops.graphs.keys import PLAIN, frozen
from fusedops.networks import recognition
from fusedops.networks.callees import Callees
from fusedops.networks.steps import AsWritten
from fusedops.ops import modulated_conv2d

Given = Tuple[Sequence[Any], Dict[str, Any]]  # A call's arguments and options, without `self`.

_tables = operator.itemgetter("_parameters", "_buffers", "_modules")
_describe = operator.attrgetter("__class__", "shape", "dtype", "device", "layout")

HAS_HOOK = AsWritten("one of its layers has a hook, or a `forward` of its own")


class Signature(NamedTuple):
    callees: Callees
    structure: tuple[Hashable, ...]  # Classes, names, shapes and torch's switches.
    numbers: tuple[Hashable, ...]  # The values of arguments and attributes.


def switches(device: torch.device) -> tuple[Hashable, ...]:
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


def _are_plain_or_tuples(values: tuple[Any, ...]) -> bool:
    """As the settings of a convolution are."""
    others = [value for value in values if type(value) not in PLAIN]
    return set(map(type, others)) == {tuple} and PLAIN.issuperset(map(type, chain.from_iterable(others)))


class _Walk:
    def __init__(self) -> None:
        self.structure: list[object] = []
        self.numbers: list[Hashable] = []
        self.tensors: list[Tensor] = []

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

    def add_modules(self, places: list[nn.Module | None], modules: list[nn.Module]) -> None:
        """Their tensors come in the order of a blueprint's."""
        states = list(map(vars, modules))
        readers = list(map(_settings_among, map(tuple, states)))
        tables = list(chain.from_iterable(map(_tables, states)))
        self.structure += chain(map(type, places), readers, map(len, tables), *tables)
        numbers, held = self.numbers, []
        for read, state in zip(readers, states):
            values = read(state)
            if not (PLAIN.issuperset(map(type, values)) or _are_plain_or_tuples(values)):
                # DataParallel's replicas and hypernetworks keep tensors as attributes.
                held += [value for value in values if isinstance(value, Tensor)]
                values = tuple([Tensor if isinstance(value, Tensor) else frozen(value) for value in values])
            numbers += values
            held += state["_parameters"].values()
            held += state["_buffers"].values()
        self.structure += map(type, held)  # Some may be None.
        self.tensors += [tensor for tensor in held if tensor is not None]


def is_trained(network: nn.Module) -> bool:
    """Whether any of its parameters needs a gradient. DataParallel's replicas have none, and are taken to need one."""
    parameters = (p for module in _in_order(network) if module is not None for p in module._parameters.values())
    return "_is_replica" in vars(network) or any(p is not None and p.requires_grad for p in parameters)


def of_call(
    function: FunctionType, module: nn.Module | None, given: Given
) -> tuple[Signature, list[Tensor]] | AsWritten:
    """The signature and the call's inputs, which are the tensors in `given` and then the module's."""
    places = [] if module is None else _in_order(module)
    modules = [each for each in places if each is not None]
    if recognition.are_observed(modules[1:]):
        return HAS_HOOK
    called = recognition.recognise(function, list(map(type, modules)))
    if isinstance(called, AsWritten):
        return called
    walk = _Walk()
    walk.add_argument(given)
    walk.add_modules(places, modules)
    walk.numbers += [frozen(operator.attrgetter(path)(module)) for path in called.nested_settings]
    inputs = walk.tensors
    requires_grad = tuple([tensor.requires_grad for tensor in inputs]) if torch.is_grad_enabled() else ()
    structure = (
        tuple(map(_describe, inputs)),
        tuple(map(Tensor.stride, inputs)),
        requires_grad if any(requires_grad) else (),
        switches(inputs[0].device),
        len(function_modes()),
        autocast_dtype(inputs[0].device),
        *walk.structure,
    )
    return Signature(called, structure, tuple(walk.numbers)), inputs
