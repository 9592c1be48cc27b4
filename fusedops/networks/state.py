"""All that the engine keeps between calls."""

from __future__ import annotations

import collections
import weakref
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Callable, Hashable, TypeVar

from fusedops.networks.schedules import Budget

if TYPE_CHECKING:
    from fusedops.networks.callees import Callees
    from fusedops.networks.definitions import Identity
    from fusedops.networks.plans import Plan, Similar
    from fusedops.networks.recognition import Recognised
    from fusedops.networks.signatures import Signature
    from fusedops.networks.steps import AsWritten
    from fusedops.networks.training import Visit

_MAX_ENTRIES = 1024
Key = TypeVar("Key")
Value = TypeVar("Value")


class Scope:
    """Which networks are accelerated."""

    def __init__(self) -> None:
        self.is_everything = False  # As under the drop-in.
        # By their ids, the modules and parameters of the networks that were given to `accelerate`.
        self.included: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        # Takes the folder of an op's wrapper. The drop-in sets it, since it has the digests of the kernels' sources.
        self.has_changed_kernels: Callable[[Path], bool] = lambda _: False


class Learned:
    """What the calls so far have shown."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.identities: weakref.WeakKeyDictionary[FunctionType, Identity] = weakref.WeakKeyDictionary()
        self.callees: dict[tuple[FunctionType, ...], Callees] = {}
        self.recognised: dict[object, Recognised] = {}
        self.plans: dict[Signature, Plan | AsWritten] = {}
        self.similars: dict[Hashable, Similar] = {}
        self.distrusted: set[FunctionType] = set()  # The authors' functions that have failed a check.
        self.outcomes: weakref.WeakKeyDictionary[object, Plan | AsWritten] = weakref.WeakKeyDictionary()  # By module.
        # By entry and grad mode, the calls since the last one that was accelerated.
        self.declines: collections.Counter[tuple[object, bool]] = collections.Counter()
        # For a whole network with unknown code, its calls since it was last accelerated.
        self.unknown_networks: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self.budget = Budget()
        # By their ids. Unlike a WeakSet, this can be listed while another thread adds to it.
        self.awaiting_backward: weakref.WeakValueDictionary[int, Visit] = weakref.WeakValueDictionary()


scope, learned = Scope(), Learned()


def keep(table: dict[Key, Value], key: Key, value: Value) -> Value:
    """A full table loses its oldest entry."""
    if key not in table and len(table) >= _MAX_ENTRIES:
        table.pop(next(iter(table)), None)
    table[key] = value
    return value
