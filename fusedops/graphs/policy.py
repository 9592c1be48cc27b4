"""When a call is worth capturing. It touches neither torch nor a GPU."""

from __future__ import annotations

from typing import Hashable

FIRST_CALLS_BEFORE_CAPTURE = 3
# A capture takes about as long as this many replays save.
_REPLAYS_THAT_PAY = 25
_MAX_KEYS = 256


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
        self._histories: dict[Hashable, _History] = {}

    def should_capture(self, key: Hashable, is_beside_graphs: bool, is_bound_by_gpu: bool) -> bool:
        """Counts a call that has no graph.

        Without a graph it would need its memory on top of that of other calls' graphs. So beside those it is captured
        as soon as it repeats, even if the GPU and not Python bounds its speed.
        """
        if key not in self._histories and len(self._histories) >= _MAX_KEYS:
            del self._histories[next(iter(self._histories))]
        history = self._histories.setdefault(key, _History())
        history.calls += 1
        history.calls_since_eviction += 1
        if history.calls < max(history.calls_before_retry, 2):
            return False
        return is_beside_graphs or (not is_bound_by_gpu and history.calls_since_eviction >= self.calls_before_capture)

    def note_failure(self, key: Hashable) -> None:
        """The cause may pass, as another thread or a shortage of memory does. Each try waits four times as long."""
        history = self._histories.setdefault(key, _History())
        history.calls_before_retry = 4 * history.calls

    def note_renewal(self) -> None:
        """The pool was freed for a reason of our own that seldom recurs, so its calls are captured again at once."""
        self.captures = self.replays = 0

    def note_eviction(self) -> None:
        """The pool was freed because the program needed that, and it may do so again."""
        has_paid = self.replays >= _REPLAYS_THAT_PAY * self.captures
        self.calls_before_capture = FIRST_CALLS_BEFORE_CAPTURE if has_paid else 2 * self.calls_before_capture
        self.captures = self.replays = 0
        for history in self._histories.values():
            history.calls_since_eviction = 0
