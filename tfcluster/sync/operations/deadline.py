"""The time that one operation has."""

from tfcluster.clock import Clock

GLANCE = 0.1
"""How often a waiting thread looks at the launcher's news. That costs no call."""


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

    def nap(self, longest: float) -> float:
        """How long to sleep before the next look. A held deadline comes no nearer, however near."""
        return longest if self.clock.held else min(longest, self.left)
