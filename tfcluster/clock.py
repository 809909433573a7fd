"""The time by which a cluster's deadlines go."""

import math
import os
import time

TICK = 0.5
"""The longest that a caller of `tick` may sleep before its next call."""

_LONGEST_GAP = 2 * TICK
_GLANCE = 0.1

# When the next tick is overdue, and the time left out so far. One value, so no reader sees half.
_ticks = math.inf, 0.0


def running_time() -> float:
    """Monotonic seconds, without those for which this process was suspended.

    No process is told that it is being stopped or frozen. So one of its threads calls `tick`
    regularly, and time does not count while a tick is overdue. Without such a thread it all does.
    """
    overdue, lost = _ticks
    return min(time.monotonic(), overdue) - lost


def tick(next_within: float = _LONGEST_GAP) -> None:
    global _ticks
    (overdue, lost), now = _ticks, time.monotonic()
    _ticks = now + next_within, lost + max(0.0, now - overdue)


def stop_ticking() -> None:
    """To follow a thread's last `tick`, or time would stand still."""
    tick(math.inf)


os.register_at_fork(after_in_child=stop_ticking)


class Clock:
    """`running_time` that also stands still while it is held, as for the debugger.

    Any thread may read.
    """

    def __init__(self) -> None:
        # The time spent held, and since when it is held now. One value, so no reader sees half.
        self._state: tuple[float, float | None] = (0.0, None)

    def __call__(self) -> float:
        lost, since = self._state
        return (running_time() if since is None else since) - lost

    @property
    def held(self) -> bool:
        return self._state[1] is not None

    def until(self, deadline: float) -> float:
        """How long to block before the next look at the deadline, which may have moved by then."""
        return max(deadline - self(), _GLANCE if self.held else 0)

    def hold(self, held: bool) -> None:
        lost, since = self._state
        if held and since is None:
            self._state = lost, running_time()
        elif not held and since is not None:
            self._state = lost + running_time() - since, None
