"""Named deadlines on a clock that is handed in, so that tests can replay a run without waiting."""

import math
from collections.abc import Callable


class Alarms:
    def __init__(self) -> None:
        self.now = 0.0
        self._alarms: dict[str, tuple[float, Callable[[], object]]] = {}

    @property
    def next(self) -> float | None:
        return min((when for when, _ in self._alarms.values()), default=None)

    def left(self, name: str) -> float:
        return self._alarms[name][0] - self.now if name in self._alarms else math.inf

    def set(self, name: str, seconds: float, action: Callable[[], object]) -> None:
        self._alarms[name] = (self.now + seconds, action)

    def cancel(self, name: str) -> None:
        self._alarms.pop(name, None)

    def clear(self, keep: str = "") -> None:
        self._alarms = {name: alarm for name, alarm in self._alarms.items() if name == keep}

    def ring(self) -> None:
        while (when := self.next) is not None and when <= self.now:
            name = next(name for name, alarm in self._alarms.items() if alarm[0] == when)
            self._alarms.pop(name)[1]()
