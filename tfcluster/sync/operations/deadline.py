"""The time that one operation has."""

import time
from collections.abc import Callable

from tfcluster.clock import Clock

POLL_INTERVAL = 0.1
"""How often a waiting thread checks for deaths that the launcher reported. That costs no call."""


def wait_briefly(condition: Callable[[], bool], seconds: float) -> None:
    """Polls a condition of this process, and gives up silently after `seconds` of real time."""
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        time.sleep(0.002)


class Deadline:
    __slots__ = ("clock", "seconds", "start")

    def __init__(self, seconds: float, clock: Clock) -> None:
        self.seconds, self.clock = seconds, clock
        self.start = clock()

    @property
    def waited(self) -> float:
        return self.clock() - self.start

    @property
    def left(self) -> float:
        return self.seconds - self.waited

    def sleep_time(self, longest: float) -> float:
        """How long to sleep before the next check.

        While the clock is held, as for the debugger, the time left does not shrink. Sleeping only
        that long would make the waiter spin.
        """
        return longest if self.clock.held else min(longest, self.left)
