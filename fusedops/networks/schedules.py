"""When a check is due, and whether there is time for it."""

from __future__ import annotations

import time

_FIRST_INTERVAL, _GROWTH = 8, 4  # In calls.
# Checks after the first may take this many seconds, and then this share of the time that passes.
_ALLOWANCE, _SHARE_OF_TIME = 0.3, 0.005
_LONGEST_GAP = 1  # Seconds between calls. A longer pause must not save up checks for the next burst of work.


class Budget:
    """The seconds that later checks may take."""

    def __init__(self) -> None:
        self.seconds, self._last_call = _ALLOWANCE, time.monotonic()

    def count_call(self) -> None:
        before, self._last_call = self._last_call, time.monotonic()
        self.seconds += _SHARE_OF_TIME * min(self._last_call - before, _LONGEST_GAP)


class Schedule:
    """For one kind of call, on one route."""

    def __init__(self) -> None:
        self.has_passed = False
        self._calls, self._next_check = 0, 1

    def count_call(self) -> bool:
        """Returns whether a check is due."""
        self._calls += 1
        return self._calls >= self._next_check

    def postpone(self) -> None:
        self._next_check += _FIRST_INTERVAL

    def note_inconclusive(self) -> None:
        self._next_check = 2 * self._calls

    def note_pass(self) -> None:
        self.has_passed, self._next_check = True, max(_FIRST_INTERVAL, _GROWTH * self._calls)
