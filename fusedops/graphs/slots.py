"""Keeps each device's graphs, in a few pools of memory, and frees a pool whenever the program could want it.

A recording is a list of graphs, each of which may read what the earlier ones have left in the pool. A graph reads
weights where they lie, so the caller's key must hold their addresses.
"""

from __future__ import annotations

import enum
import threading
import time
import weakref
from typing import Any, Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from fusedops import _compat
from fusedops.graphs import cuda, threads
from fusedops.graphs.policy import Policy

MAX_RECORDINGS = 32  # In each pool.
MEMORY_SHARE = 0.1  # Of what the process may have, for all of a device's pools. It is doubled by a backward pass.
LITTLE = 1 << 28  # Bytes that are not worth giving up graphs for.
_LEAST_SLAB = 1 << 25


class Role(enum.Enum):
    """Each has a pool, so that what a generator's forward pass keeps outlasts the calls before its backward pass."""

    MAIN = enum.auto()
    FROZEN_DISCRIMINATOR = enum.auto()
    MAPPING_AND_AUGMENT = enum.auto()  # These need next to no memory.


class NoGraph(Exception):
    """Another thread, or the program, has freed the recording since it was last seen."""


_lock = threading.Lock()  # For all the slots. It is not reentrant, so that a finalizer cannot interrupt its own thread.
_slots: dict[tuple[torch.device, Role], Slot] = {}


class Slot:
    """One role's pool on one device, with its recordings."""

    def __init__(self, device: torch.device, role: Role) -> None:
        self.device, self.role, self.policy = device, role, Policy()
        self.pool: cuda.Pool | None = None
        self.recordings: dict[tuple[Hashable, Hashable], list[cuda.Graph]] = {}  # By the caller's key and name.
        self.capture_seconds = 0.0  # What it would cost to free the pool.
        self._slab = 0  # For the next pool.
        self._held: object = None  # The call, recording and graph whose intermediate results the pool still holds.
        self._watchers: list[weakref.ref[Any]] = []
        self._has_lost_weights = False

    def has(self, key: Hashable, names: Iterable[Hashable]) -> bool:
        return all((key, name) in self.recordings for name in names)

    def should_capture(self, key: Hashable, is_bound_by_gpu: bool) -> bool:
        with _lock:
            is_beside_graphs = self.role is not Role.MAPPING_AND_AUGMENT and bool(_large_slots(self.device))
            return self.policy.should_capture(key, is_beside_graphs, is_bound_by_gpu)

    def obstacle(self, key: Hashable, need: int, has_backward: bool) -> str | None:
        """Why a call that needs this many bytes cannot be captured now, if it cannot."""
        available, allowed = cuda.memory(self.device)
        bound = self._share(has_backward) * allowed
        others = sum(slot.pool.size for slot in _open_slots(self.device) if slot.pool and slot is not self)
        reason = None
        if threads.might_use_gpu():
            reason = "another thread might be using the GPU"
        elif not cuda.has_caching_allocator():
            reason = "torch's caching allocator is not in use"
        elif available < 2 * bound:
            reason = "GPU memory is short"
        elif others + need > bound:
            reason = self._too_large(has_backward)
        if reason:
            self.policy.note_failure(key)
        return reason

    def capture(
        self,
        key: Hashable,
        wanted: Mapping[Any, Sequence[cuda.Pass]],
        need: int,
        has_backward: bool,
        weights: Sequence[Tensor],
    ) -> str | None:
        """Make those of the named recordings that are missing. Returns why that failed, if it did."""
        with _lock:
            pool, start, failure = self._pool_for(need, has_backward), time.perf_counter(), None
            try:
                for name, passes in wanted.items():
                    if (key, name) not in self.recordings:
                        self.policy.captures += 1
                        self.recordings[key, name] = pool.capture(passes)
            except RuntimeError as error:
                failure = f"capturing it failed ({str(error).splitlines()[0]})"
            size = sum(slot.pool.size for slot in _open_slots(self.device) if slot.pool)
            if not failure and size > self._share(has_backward) * cuda.memory(self.device)[1]:
                failure = self._too_large(has_backward)
            if failure:
                self.policy.note_failure(key)
                self.evict()
                cuda.empty_cache()
            else:
                self.capture_seconds += time.perf_counter() - start
                self._watchers += [weakref.ref(tensor.untyped_storage(), self._lose_weights) for tensor in weights]
            return failure

    def replay(self, key: Hashable, name: Hashable, given: Sequence[Sequence[Tensor]], holder: object) -> Any:
        """`given` has the inputs of the recording's first graphs, and the result is that of the last of those. The
        earlier ones are replayed too, unless the pool still holds what they left for the call that `holder` names."""
        with _lock:
            graphs = self.recordings.get((key, name))
            if graphs is None or self.pool is None:
                raise NoGraph
            last = len(given) - 1
            first = last if self._held == (holder, name, last - 1) else 0
            self._held = None
            self.policy.replays += first == 0
            for index in range(first, last + 1):
                result = self.pool.replay(graphs[index], given[index])
            self._held = holder, name, last
            return result

    def evict(self) -> None:
        if self.pool is not None:
            self.policy.note_eviction()
            self._close()
        self._slab = 0

    def renew(self) -> None:
        self.policy.note_renewal()
        self._close()

    def _share(self, has_backward: bool) -> float:
        is_training = has_backward or any(slot.pool and slot.pool.has_backward for slot in _open_slots(self.device))
        return 2 * MEMORY_SHARE if is_training else MEMORY_SHARE

    def _too_large(self, has_backward: bool) -> str:
        return f"graphs would keep more than {self._share(has_backward):.0%} of the GPU memory that the process may use"

    def _pool_for(self, need: int, has_backward: bool) -> cuda.Pool:
        if self._has_lost_weights or len(self.recordings) >= MAX_RECORDINGS:
            self.evict()
        self._slab = max(self._slab, need if need >= _LEAST_SLAB else 0)
        if self.pool is not None and (self._slab > 1.2 * self.pool.slab or has_backward > self.pool.has_backward):
            self.renew()
        if self._slab:
            cuda.empty_cache()  # The pool takes the place of what earlier calls have left there.
        if self.pool is None:
            self.pool = cuda.Pool(self.device, self.role.name, self._slab, has_backward)
        return self.pool

    def _close(self) -> None:
        pool, self.pool = self.pool, None
        self.recordings, self._watchers = {}, []
        self.capture_seconds, self._held, self._has_lost_weights = 0.0, None, False
        if pool is not None:
            pool.close()

    def _lose_weights(self, _: object) -> None:
        """A network has been deleted or moved. This may run on any thread, at any allocation of a Python object."""
        self._has_lost_weights = True
        if not _compat.is_capturing() and _lock.acquire(blocking=False):
            try:
                self.evict()
            finally:
                _lock.release()


def slot(device: torch.device, role: Role) -> Slot:
    return _slots.get((device, role)) or _slots.setdefault((device, role), Slot(device, role))


def _open_slots(device: torch.device | None = None) -> list[Slot]:
    return [each for each in list(_slots.values()) if each.pool is not None and device in (None, each.device)]


def _large_slots(device: torch.device) -> list[Slot]:
    return [each for each in _open_slots(device) if each.role is not Role.MAPPING_AND_AUGMENT]


def _slots_in_the_way(device: torch.device) -> list[Slot]:
    """Those whose idle memory would show in the peak of a call that runs without a graph."""
    large = _large_slots(device)
    is_much = sum(each.pool.size for each in large if each.pool) > LITTLE
    return large if is_much and not _compat.is_capturing() else []


def seconds_to_recapture(device: torch.device) -> float:
    return sum(each.capture_seconds for each in _slots_in_the_way(device))


def make_room(device: torch.device, is_for_a_check: bool = False) -> None:
    """Before a large call that has no graph."""
    in_the_way = _slots_in_the_way(device)
    if in_the_way:
        with _lock:
            for each in in_the_way:
                if is_for_a_check:
                    each.renew()
                else:
                    each.evict()
        cuda.empty_cache()


def free_all() -> None:
    if _open_slots() and not _compat.is_capturing():
        with _lock:
            for each in _open_slots():
                each.evict()


def _before_emptying_cache() -> None:
    free_all()
    if cuda.closed_pools and not (_open_slots() or _compat.is_capturing() or threads.might_use_gpu()):
        cuda.free_cublas_workspaces()


cuda.watch_allocator(_before_emptying_cache, free_all)
