"""Tells when a short pause is cheaper than joining the waiters.

A wait takes three steps: to join, to sleep and to try again. Where several consumers outrun their
producers, each would wait for every item, and those steps would slow the producers down. After a
pause many items are there, and take one step each. The same holds for producers at a full queue.

A task that has its side to itself, or whose items are far apart, never pauses. Where few items come
during a pause, as when each waits for the answer to the last, pausing stops for a while.
"""

import math
import time
from collections.abc import Callable

PAUSE = 0.02

_RECENT = 0.05
_WORTHWHILE_ITEMS = 8
_BACK_OFF = 2.0


class Pace:
    """Of one side of a queue. Threads may race here, since it is only a hint."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._number = 0
        self._number_at_pause = -math.inf
        self._moved_at = self._contended_at = self._backed_off_at = -math.inf

    @property
    def is_contended(self) -> bool:
        now = self._clock()
        return now - self._contended_at < _RECENT and now - self._backed_off_at > _BACK_OFF

    def note(self, number: int) -> None:
        """This process has moved the item with this number. A gap shows that others moved some."""
        now = self._clock()
        if number > self._number + 1 and now - self._moved_at < _RECENT:
            self._contended_at = now
        self._number, self._moved_at = number, now

    def next_pause(self) -> float:
        """The seconds to sleep, after an attempt at a contended queue has failed."""
        moved, self._number_at_pause = self._number - self._number_at_pause, self._number
        if moved >= _WORTHWHILE_ITEMS:
            return PAUSE
        self._backed_off_at, self._number_at_pause = self._clock(), -math.inf
        return 0
