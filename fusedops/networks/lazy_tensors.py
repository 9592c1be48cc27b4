"""What a fork's own `forward` gets from a layer, in place of a result whose last pass has not run.

Handed to the next layer, it lets the two share that pass. If the fork computes with it, the pass runs then.
"""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor

from fusedops.graphs.nested import mapped
from fusedops.networks.steps import Deferred

# An operator that is missing here raises, and the call's trial then does without lazy tensors.
_OPERATORS = "add radd sub rsub mul rmul truediv rtruediv pow neg getitem len eq ne lt le gt ge bool repr"


class Lazy(Deferred):
    def __init__(self, deferred: Any) -> None:
        self._value: Deferred | Tensor = deferred
        self.shape, self.dtype = deferred.shape, deferred.dtype

    def tensor(self) -> Tensor:
        if isinstance(self._value, Deferred):
            self._value = self._value.tensor()
        return self._value

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, arguments: Any = (), options: Any = None
    ) -> Any:
        return function(*_finished(arguments), **_finished(options or {}))


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.tensor(), name)(*_finished(others))


for _name in _OPERATORS.split():
    setattr(Lazy, f"__{_name}__", _operator(f"__{_name}__"))


def _finished(value: Any) -> Any:
    return mapped(value, Lazy.tensor, Lazy)


def for_fork(result: Any) -> Any:
    """From what a step has returned."""
    return mapped(result, Lazy, Deferred)


def for_layer(given: Any) -> Any:
    """From the arguments or the options that a fork gives it."""
    return mapped(given, lambda lazy: lazy._value, Lazy)
