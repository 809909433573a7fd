"""The supervisor's open questions about where the tasks are, each with a deadline."""

import itertools
from collections.abc import Callable
from functools import partial

from tfcluster.launcher.policy.events import Decision, Inspect, Inspected
from tfcluster.launcher.policy.timers import Alarms

INSPECTION_TIMEOUT = 5.0


class Inspections:
    def __init__(self, alarms: Alarms, decide: Callable[[Decision], None]) -> None:
        self._alarms, self._decide = alarms, decide
        self._open: dict[int, Callable[[Inspected], None]] = {}
        self._numbers = itertools.count()

    def ask(
        self,
        tasks: list[str],
        then: Callable[[Inspected], None],
        *,
        idle_only: bool = False,
        with_waits: bool = False,
    ) -> int:
        """Calls `then` once, with no findings if the agents do not answer in time."""
        number = next(self._numbers)
        self._open[number] = then
        self._alarms.set(f"inspect {number}", INSPECTION_TIMEOUT, partial(self.give_up, number))
        self._decide(Inspect(number, tasks, idle_only, with_waits))
        return number

    def give_up(self, number: int) -> None:
        self.on_answer(Inspected(number, {}))

    def on_answer(self, answer: Inspected) -> None:
        self._alarms.cancel(f"inspect {answer.number}")
        if then := self._open.pop(answer.number, None):
            then(answer)
