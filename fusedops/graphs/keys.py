"""Which calls may share a graph. A graph freezes every number of a call, and the address of every weight."""

from __future__ import annotations

from typing import Any, Hashable, Iterable, NamedTuple

from torch import Tensor

# The types that are their own key. NumPy's scalars join them as they are met, since we cannot import NumPy.
PLAIN = {bool, int, float, str, type(None)}


class Key(NamedTuple):
    call: Hashable  # Stands for the function, its numbers and the shapes of its tensors.
    addresses: tuple[int, ...]


def key_for(call: Hashable, weights: Iterable[Tensor]) -> Key:
    """An edit of a weight's values keeps the key, since each replay reads them where they lie."""
    return Key(call, tuple(map(Tensor.data_ptr, weights)))


class Opaque(NamedTuple):
    """Stands for a value that a key cannot hold."""

    kind: type


def frozen(value: Any) -> Hashable:
    """A copy that can be hashed, and that no later edit of the value changes."""
    kind = type(value)
    if kind in (list, tuple):
        items = tuple([item if type(item) in PLAIN else frozen(item) for item in value])
        return Opaque(kind) if Opaque in map(type, items) else items
    if kind not in PLAIN:
        if kind.__module__ != "numpy" or not hasattr(value, "tobytes"):
            return Opaque(kind)
        if kind.__name__ == "ndarray":
            return value.shape, value.dtype.str, value.tobytes()
        PLAIN.add(kind)
    scalar: Hashable = value
    return scalar


def is_opaque(value: object) -> bool:
    return isinstance(frozen(value), Opaque)
