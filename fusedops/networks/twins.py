"""A network as it was when a call began. Steps, and the author's methods too, run on this in place of the modules.

A twin has no hooks, and nothing that the program does later can change it. So a call can be computed again on other
tensors, such as copies, and the program cannot see that.
"""

from __future__ import annotations

from types import FunctionType, MethodType
from typing import Any, Iterator, Mapping, NamedTuple

from torch import Tensor

from fusedops.graphs.branch import side_stream_waits_for_main
from fusedops.graphs.nested import tensors_in
from fusedops.networks import lazy_tensors, log, modes
from fusedops.networks.methods import Method
from fusedops.networks.recognition import CONTAINER, SEQUENCE
from fusedops.networks.steps import AsWritten, Unusual, finish
from fusedops.networks.variants import Variant


class Blueprint(NamedTuple):
    """A module without its tensors."""

    method: Method
    function: Any  # Its `forward`, as the author wrote it. mypy would take a FunctionType here for a method.
    settings: dict[str, object]  # Its other attributes.
    tensors: list[str]  # Their names. A call's inputs have them in this order, and then the children's.
    children: dict[str, Blueprint]
    variant: Variant | None
    is_true: bool  # A layer is, whether or not it has children. An empty list of layers is not.
    helpers: Mapping[str, FunctionType]  # The other methods that a fork's own `forward` calls.

    def variants(self) -> Iterator[Variant]:
        """Its own, and those of all the modules within it."""
        if self.variant is not None:
            yield self.variant
        for child in self.children.values():
            yield from child.variants()

    def tensor_names(self) -> Iterator[str]:
        yield from self.tensors
        for child in self.children.values():
            yield from child.tensor_names()


class Twin:
    def __init__(
        self, blueprint: Blueprint, tensors: Iterator[Tensor], is_in_chain: bool = False, is_in_fork: bool = False
    ) -> None:
        self._blueprint, self._is_in_chain, self._is_in_fork = blueprint, is_in_chain, is_in_fork
        # A list of layers is only the way to them.
        is_chain = blueprint.method.is_chain or (is_in_chain and blueprint.method is CONTAINER)
        attributes = vars(self)
        attributes.update(blueprint.settings)
        attributes.update(zip(blueprint.tensors, tensors))
        for name, child in blueprint.children.items():
            attributes[name] = Twin(child, tensors, is_chain, is_in_fork or blueprint.method.is_fork)

    def __getattr__(self, name: str) -> Any:
        helper, drawing = self._blueprint.helpers.get(name), self._blueprint.method.drawing
        if helper is None or drawing is None:
            raise AttributeError(name)
        return MethodType(drawing(helper, modes.current().draws), self)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        method, function, mode = self._blueprint.method, self._blueprint.function, modes.current()
        variant, is_called_by_fork = self._blueprint.variant, self._is_in_fork and self._is_in_chain
        if is_called_by_fork:
            arguments, options = lazy_tensors.for_layer((arguments, options))
            if mode.handed is not None:
                mode.handed.extend((tensor, tensor._version) for tensor in tensors_in((arguments, options)))
        fitted = (arguments, options) if variant is None else variant.for_step(arguments, options)
        if self._is_in_fork:
            if not fitted:
                raise Unusual(f"it gives {function.__qualname__} an option that no known version has")
            if method.pool is not None:
                raise Unusual(f"it calls {function.__qualname__}, which is a network of its own")
            side_stream_waits_for_main()  # A known network makes all its layers' arguments before it calls the first.
        arguments, options = fitted or (arguments, options)
        if fitted and mode.is_fused and method.step is not None:
            result = method.step(self, *arguments, **options)
            if not isinstance(result, AsWritten):
                mode.verdicts.setdefault(function, None)
                if not self._is_in_chain:
                    return finish(result)
                log.note(function, "is fused with its neighbours")
                return lazy_tensors.for_fork(result) if is_called_by_fork else result
            if method.label != SEQUENCE.label:
                mode.verdicts[function] = result.reason
                log.note(function, f"runs as written: {result.reason}")
        as_written = function if method.drawing is None else method.drawing(function, mode.draws)
        return finish(as_written(self, *finish(arguments), **dict(zip(options, map(finish, options.values())))))

    def __bool__(self) -> bool:
        return self._blueprint.is_true

    def __iter__(self) -> Iterator[Twin]:
        return (getattr(self, name) for name in self._blueprint.children)

    def __len__(self) -> int:
        return len(self._blueprint.children)

    def __getitem__(self, index: int | slice) -> Twin | list[Twin]:
        return list(self)[index]


def label_of(child: object) -> str | None:
    """Which row of which table an attribute of a twin is, as "family.Class"."""
    return child._blueprint.method.label if isinstance(child, Twin) else None


def function_of(twin: Twin) -> FunctionType:
    function: FunctionType = twin._blueprint.function
    return function
