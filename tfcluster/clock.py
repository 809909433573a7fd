"""The clock for a cluster's deadlines, which leaves out suspensions and stops in the debugger."""

import math
import os
import time

TICK = 0.5
"""The longest that a caller of `tick` may sleep before its next call."""

_LONGEST_GAP = 2 * TICK
_RECHECK_WHILE_HELD = 0.1

# When the next tick will be overdue, and the seconds skipped so far. One tuple, so that another
# thread reads both at once.
_ticks = math.inf, 0.0


def running_time() -> float:
    """Monotonic seconds, without those for which this process was suspended.

    No process is told that it is being stopped or frozen. So one of its threads calls `tick`
    regularly, and time does not count while a tick is overdue. With no such thread, all counts.
    """
    overdue, skipped = _ticks
    return min(time.monotonic(), overdue) - skipped


def tick(next_within: float = _LONGEST_GAP) -> None:
    global _ticks
    (overdue, skipped), now = _ticks, time.monotonic()
    _ticks = now + next_within, skipped + max(0.0, now - overdue)


def stop_ticking() -> None:
    """Call this after a thread's last `tick`, or time would stand still."""
    tick(math.inf)


os.register_at_fork(after_in_child=stop_ticking)


class Clock:
    """`running_time` that can also be stopped by hand, with `hold`.

    The launcher holds the clocks of the whole cluster while a task is in the debugger or a host is
    suspended, so that nobody times out on it. Any thread may read.
    """

    def __init__(self) -> None:
        # The seconds spent held, and when the current hold began. One tuple, as with `_ticks`.
        self._state: tuple[float, float | None] = (0.0, None)

    def __call__(self) -> float:
        skipped, since = self._state
        return (running_time() if since is None else since) - skipped

    @property
    def held(self) -> bool:
        return self._state[1] is not None

    def until(self, deadline: float) -> float:
        """How long to block before checking the deadline again. A hold may postpone it."""
        return max(deadline - self(), _RECHECK_WHILE_HELD if self.held else 0)

    def hold(self, held: bool) -> None:
        skipped, since = self._state
        if held and since is None:
            self._state = skipped, running_time()
        elif not held and since is not None:
            self._state = skipped + running_time() - since, None
