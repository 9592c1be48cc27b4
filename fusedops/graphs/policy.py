"""When to capture a call, and when to keep, renew or evict a pool of graphs. It touches neither torch nor a GPU."""

from __future__ import annotations

import enum
from typing import Hashable, NamedTuple

FIRST_CALLS_BEFORE_CAPTURE = 3
MAX_RECORDINGS = 32  # In each pool.
MEMORY_SHARE = 0.1  # Of what the process may have, for all of a device's pools. It is doubled by a backward pass.
# In training the pools replace activations that the program would hold anyway. So on a small card the share is doubled
# again, up to these bytes. With more, pools that lie idle have been seen to pass the author's peak.
_MOST_FOR_TRAINING = 16 << 30
LITTLE = 1 << 28  # Bytes that are not worth giving up graphs for.
LEAST_SLAB = 1 << 25  # A call that needs fewer bytes reserves none in advance.
_SLAB_SLACK = 1.2  # A pool may grow this much beyond its slab.
_REPLAYS_THAT_PAY = 25  # A capture takes about as long as this many replays save.
_MAX_KEYS = 256
_WORKSPACE = 1 << 25  # The most bytes that torch gives cuBLAS for a stream.


def room_for_side_stream(need: int) -> int:
    """As written, a call takes at least half as much again as it needs fused. A second stream may have that half."""
    return need // 2 - _WORKSPACE


class State(enum.Enum):
    """Of a key that has no graph."""

    NEW = enum.auto()
    COUNTING = enum.auto()  # It has not yet repeated often enough.
    BACKING_OFF = enum.auto()  # Its capture has failed, or could not begin.
    BOUND_BY_GPU = enum.auto()  # A graph would save it nothing.
    DUE = enum.auto()


class Fate(enum.Enum):
    """Of a pool, when another call is to be captured."""

    KEEP = enum.auto()
    RENEW = enum.auto()  # It is freed for a reason that seldom recurs, and its calls are captured again at once.
    EVICT = enum.auto()  # It is freed, and its calls must earn their graphs again.


class Memory(NamedTuple):
    """Of one device, in bytes."""

    available: int  # What the process could still have for tensors or graphs.
    allowed: int  # The most that it may have in all.
    is_training: bool  # Some graph has a backward pass, or is about to.

    def obstacle(self, total: int) -> str | None:
        """Why the device's pools may not grow to `total`, if they may not."""
        is_short = self.available < 2 * max(total, MEMORY_SHARE * self.allowed)
        return self.excess(total) or ("GPU memory is short" if is_short else None)

    def excess(self, total: int) -> str | None:
        bound = MEMORY_SHARE * self.allowed
        if self.is_training:
            bound = max(2 * bound, min(4 * bound, _MOST_FOR_TRAINING))
        if total <= bound:
            return None
        return f"graphs would keep more than {bound / self.allowed:.0%} of the GPU memory that the process may use"


class Layout(NamedTuple):
    """Of a pool. torch never joins pieces of memory, so a pool begins as one slab that is large enough."""

    slab: int = 0
    has_backward: bool = False

    def fate(self, wanted: Layout, recordings: int, has_lost_weights: bool) -> Fate:
        if has_lost_weights or recordings >= MAX_RECORDINGS:
            return Fate.EVICT
        is_too_small = wanted.slab > _SLAB_SLACK * self.slab
        lacks_backward = wanted.has_backward and not self.has_backward
        return Fate.RENEW if is_too_small or lacks_backward else Fate.KEEP


class _History:
    """Of the calls with one key that have had no graph."""

    def __init__(self) -> None:
        self.calls = 0
        self.calls_since_eviction = 0
        self.calls_before_retry = 0


class Policy:
    """For the graphs that share one pool of memory."""

    def __init__(self) -> None:
        self.calls_before_capture = FIRST_CALLS_BEFORE_CAPTURE
        self.captures = self.replays = 0  # Of the present pool.
        self._slab = 0  # It outlasts a renewal, so that the largest call still fits.
        self._histories: dict[Hashable, _History] = {}

    def count_call(self, key: Hashable, is_beside_graphs: bool, is_bound_by_gpu: bool) -> State:
        """For a call that has no graph.

        Without a graph it would need its memory on top of that of other calls' graphs. So beside those it is captured
        as soon as it repeats, even if the GPU and not Python bounds its speed.
        """
        if key not in self._histories and len(self._histories) >= _MAX_KEYS:
            del self._histories[next(iter(self._histories))]
        history = self._histories.setdefault(key, _History())
        history.calls += 1
        history.calls_since_eviction += 1
        if history.calls == 1:
            return State.NEW
        if history.calls < history.calls_before_retry:
            return State.BACKING_OFF
        if is_beside_graphs:
            return State.DUE
        if is_bound_by_gpu:
            return State.BOUND_BY_GPU
        return State.DUE if history.calls_since_eviction >= self.calls_before_capture else State.COUNTING

    def layout_for(self, need: int, has_backward: bool) -> Layout:
        """For a pool that suits a call of `need` bytes, and the earlier ones too."""
        if need >= LEAST_SLAB:
            self._slab = max(self._slab, need)
        return Layout(self._slab, has_backward)

    def note_failure(self, key: Hashable) -> None:
        """The cause may pass, as another thread or a shortage of memory does. Each try waits four times as long."""
        history = self._histories.setdefault(key, _History())
        history.calls_before_retry = 4 * history.calls

    def note_freed(self, fate: Fate) -> None:
        """After an eviction the program may need the memory again, so graphs that have not paid must wait longer."""
        if fate is Fate.EVICT:
            has_paid = self.replays >= _REPLAYS_THAT_PAY * self.captures
            self.calls_before_capture = FIRST_CALLS_BEFORE_CAPTURE if has_paid else 2 * self.calls_before_capture
            self._slab = 0
            for history in self._histories.values():
                history.calls_since_eviction = 0
        self.captures = self.replays = 0
