"""The time that one operation has."""

from tfcluster.clock import Clock

POLL_INTERVAL = 0.1
"""How often a waiting thread checks for deaths that the launcher reported. That costs no call."""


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
