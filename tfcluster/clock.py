"""The time by which a cluster's deadlines go."""

import time

_GLANCE = 0.1


class Clock:
    """Monotonic seconds that stand still while a task is in the debugger. Any thread may read."""

    def __init__(self) -> None:
        # The time spent held, and since when it is held now. One value, so no reader sees half.
        self._state: tuple[float, float | None] = (0.0, None)

    def __call__(self) -> float:
        lost, since = self._state
        return (time.monotonic() if since is None else since) - lost

    @property
    def held(self) -> bool:
        return self._state[1] is not None

    def until(self, deadline: float) -> float:
        """How long to block before the next look at the deadline, which may have moved by then."""
        return max(deadline - self(), _GLANCE if self.held else 0)

    def hold(self, held: bool) -> None:
        lost, since = self._state
        if held and since is None:
            self._state = lost, time.monotonic()
        elif not held and since is not None:
            self._state = lost + time.monotonic() - since, None
