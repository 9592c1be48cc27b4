"""Keeps each device's graphs, in a few pools of memory, and frees a pool whenever the program could want it.

A recording is a list of graphs, each of which may read what the earlier ones have left in the pool.
"""

from __future__ import annotations

import threading
import time
import weakref
from typing import Any, Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from fusedops import _compat
from fusedops.graphs import cuda, policy, threads
from fusedops.graphs.keys import Key
from fusedops.graphs.policy import Fate, State

_WOULD_KEEP_WORKSPACES = "beside the program's own streams or graphs, some of its memory could never be given back"


class NoGraph(Exception):
    """The call must run without one. Another thread, or the program, may have freed it since it was last seen."""


_lock = threading.Lock()  # For all the slots. It is not reentrant, so that a finalizer cannot interrupt its own thread.
_slots: dict[tuple[torch.device, str], Slot] = {}


class Slot:
    """The place of one pool on one device, with its recordings. A small one is never freed to make room."""

    def __init__(self, device: torch.device, is_small: bool) -> None:
        self.device, self.is_small, self.policy = device, is_small, policy.Policy()
        self.pool: cuda.GraphPool | None = None
        self.recordings: dict[tuple[Key, Hashable], list[cuda.Graph]] = {}  # By the caller's key and name.
        self.capture_seconds = 0.0  # What it would cost to free the pool.
        self._held: object = None  # The call, recording and graph whose intermediate results the pool still holds.
        self._watchers: list[weakref.ref[torch.UntypedStorage]] = []
        self._has_lost_weights = False

    def has(self, key: Key, names: Iterable[Hashable]) -> bool:
        return all((key, name) in self.recordings for name in names)

    def count_call(self, key: Key, is_bound_by_gpu: bool) -> State:
        with _lock:
            is_beside_graphs = not self.is_small and bool(_large_slots(self.device))
            return self.policy.count_call(key, is_beside_graphs, is_bound_by_gpu)

    def obstacle(self, key: Key, need: int, has_backward: bool) -> str | None:
        """Why a call that needs this many bytes cannot be captured now, if it cannot."""
        reason: str | None
        if not threads.can_be_held():
            reason = threads.MIGHT_USE_GPU
        elif not cuda.has_caching_allocator():
            reason = "torch's caching allocator is not in use"
        elif not cuda.can_free_cublas_workspaces():
            reason = _WOULD_KEEP_WORKSPACES
        else:
            others = [each for each in _open_slots(self.device) if each is not self]
            reason = self._memory(has_backward).obstacle(_size(others) + need)
        if reason:
            self.policy.note_failure(key)
        return reason

    def capture(
        self,
        key: Key,
        wanted: Mapping[Hashable, Sequence[cuda.Pass]],
        need: int,
        has_backward: bool,
        weights: Sequence[Tensor],
    ) -> str | None:
        """Make those of the named recordings that are missing. Returns why that failed, if it did."""
        with threads.holding() as are_held, _lock:
            # Until it was held, another thread could still begin to use a stream of its own.
            if not (are_held and cuda.can_free_cublas_workspaces()):
                self.policy.note_failure(key)
                return _WOULD_KEEP_WORKSPACES if are_held else threads.MIGHT_USE_GPU
            pool, start = self._pool_for(need, has_backward), time.perf_counter()
            try:
                for name, passes in wanted.items():
                    if (key, name) not in self.recordings:
                        self.policy.captures += 1
                        self.recordings[key, name] = pool.capture(passes)
                failure = self._memory(has_backward).excess(_size(_open_slots(self.device)))
            except RuntimeError as error:
                failure = f"capturing it failed ({str(error).splitlines()[0]})"
            if failure:
                self.policy.note_failure(key)
                self.free(Fate.EVICT)
                cuda.empty_cache()
            else:
                self.capture_seconds += time.perf_counter() - start
                self._watchers += [weakref.ref(tensor.untyped_storage(), self._lose_weights) for tensor in weights]
            return failure

    def replay(self, key: Key, name: Hashable, given: Sequence[Sequence[Tensor]], holder: object) -> Any:
        """`given` has the inputs of the recording's first graphs, and the result is that of the last of those. The
        earlier ones are replayed too, unless the pool still holds what they left for the call that `holder` names."""
        with _lock:
            graphs = self.recordings.get((key, name))
            if graphs is None or self.pool is None:
                raise NoGraph
            last = len(given) - 1
            first = last if self._held == (holder, name, last - 1) else 0
            self._held = None
            if first == 0:
                self.policy.replays += 1
            for index in range(first, last + 1):
                result = self.pool.replay(graphs[index], given[index])
            self._held = holder, name, last
            return result

    def free(self, fate: Fate) -> None:
        pool, self.pool = self.pool, None
        self.recordings, self._watchers = {}, []
        self.capture_seconds, self._held, self._has_lost_weights = 0.0, None, False
        if pool is not None:
            self.policy.note_freed(fate)
            pool.close()

    def _memory(self, has_backward: bool) -> policy.Memory:
        is_training = has_backward or any(pool.layout.has_backward for pool in _pools(_open_slots(self.device)))
        return policy.Memory(*cuda.memory(self.device), is_training)

    def _pool_for(self, need: int, has_backward: bool) -> cuda.GraphPool:
        if self.pool is not None:
            wanted = self.policy.layout_for(need, has_backward)
            fate = self.pool.layout.fate(wanted, len(self.recordings), self._has_lost_weights)
            if fate is not Fate.KEEP:
                self.free(fate)
        layout = self.policy.layout_for(need, has_backward)
        if layout.slab:
            cuda.empty_cache()  # The pool takes the place of what earlier calls have left there.
        if self.pool is None:
            self.pool = cuda.GraphPool(self.device, layout)
        return self.pool

    def _lose_weights(self, _: object) -> None:
        """The weights have been deleted or moved. This may run on any thread, at any allocation of a Python object."""
        self._has_lost_weights = True
        if not _compat.is_capturing() and _lock.acquire(blocking=False):
            try:
                self.free(Fate.EVICT)
            finally:
                _lock.release()


def slot(device: torch.device, name: str, is_small: bool) -> Slot:
    return _slots.get((device, name)) or _slots.setdefault((device, name), Slot(device, is_small))


def _open_slots(device: torch.device | None = None) -> list[Slot]:
    return [each for each in list(_slots.values()) if each.pool is not None and device in (None, each.device)]


def _large_slots(device: torch.device) -> list[Slot]:
    return [each for each in _open_slots(device) if not each.is_small]


def _pools(slots: Iterable[Slot]) -> list[cuda.GraphPool]:
    return list(filter(None, [each.pool for each in slots]))


def _size(slots: Iterable[Slot]) -> int:
    return sum(pool.size for pool in _pools(slots))


def seconds_to_recapture(device: torch.device) -> float:
    return sum(each.capture_seconds for each in _large_slots(device))


def _free_large_slots(device: torch.device, fate: Fate) -> None:
    with _lock:
        for each in _large_slots(device):
            each.free(fate)


def make_room(device: torch.device, fate: Fate = Fate.EVICT) -> None:
    """Before a large call that has no graph, in whose peak the pools' idle memory would show."""
    if _size(_large_slots(device)) > policy.LITTLE and not _compat.is_capturing():
        _free_large_slots(device, fate)
        cuda.empty_cache()


def make_all_room(device: torch.device) -> None:
    """Before a rare call that needs as much memory as the program ever does. The graphs are captured again after it."""
    _free_large_slots(device, Fate.RENEW)
    cuda.empty_cache()


def free_all() -> None:
    if _open_slots() and not _compat.is_capturing():
        with _lock:
            for each in _open_slots():
                each.free(Fate.EVICT)


cuda.watch_allocator(free_all)
