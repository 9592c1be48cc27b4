"""What a fork's own `forward` gets from a layer, in place of a result whose last pass has not run.

Handed to the next layer, it lets the two share that pass. If the fork computes with it, the pass runs then.
"""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor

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
        return function(*_each(arguments, Lazy.tensor), **_each(options or {}, Lazy.tensor))


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.tensor(), name)(*_each(others, Lazy.tensor))


for _name in _OPERATORS.split():
    setattr(Lazy, f"__{_name}__", _operator(f"__{_name}__"))


def _each(value: Any, change: Callable[[Lazy], object]) -> Any:
    if type(value) is dict:
        return {key: _each(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_each(item, change) for item in value])
    return change(value) if isinstance(value, Lazy) else value


def for_fork(result: Any) -> Any:
    """From what a step has returned."""
    if type(result) is tuple:
        return tuple(map(for_fork, result))
    return Lazy(result) if isinstance(result, Deferred) else result


def for_layer(given: Any) -> Any:
    """From the arguments or the options that a fork gives it."""
    return _each(given, lambda lazy: lazy._value)
