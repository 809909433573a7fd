"""The time that other commands get to finish, once the tasks that the run waits for are done."""

from collections.abc import Callable
from functools import partial

from tfcluster.launcher.policy.events import Decision, Say
from tfcluster.launcher.policy.records import TaskRecord
from tfcluster.launcher.policy.roster import Roster
from tfcluster.launcher.policy.timers import Timers
from tfcluster.names import list_tasks
from tfcluster.spec import Spec


class Linger:
    def __init__(
        self,
        spec: Spec,
        roster: Roster,
        timers: Timers,
        decide: Callable[[Decision], None],
        done: Callable[[], object],
    ) -> None:
        self._spec, self._roster, self._timers = spec, roster, timers
        self._decide, self._done = decide, done
        self._allowed: dict[str, float] = {}
        self._passed = -1.0  # the longest allowance that has run out

    def begin(self, run_time_left: float) -> None:
        """A job's own `linger` ends with `timeouts.run`."""
        longest = max(self._spec.timeouts.linger, run_time_left)
        self._allowed = {t.name: min(self._spec.linger_of(t.name), longest) for t in self._roster}
        for seconds in set(self._allowed.values()):
            self._timers.set(f"linger {seconds}", seconds, partial(self._on_passed, seconds))

    @property
    def is_over(self) -> bool:
        return not self._roster.any(self._lingers)

    def _lingers(self, task: TaskRecord) -> bool:
        has_time = self._allowed.get(task.name, -1.0) > self._passed
        return task.now.running and not task.resident and has_time

    def _on_passed(self, seconds: float) -> None:
        self._passed = seconds
        tasks = [task.name for task in self._roster if self._lingers(task)]
        if not tasks:
            self._done()
        elif any(self._roster[task].now.ended_by is None for task in tasks):
            most = max(self._allowed[task] for task in tasks) - seconds
            text = f"The work is done. Waiting up to {most:.0f} s more for {list_tasks(tasks)}."
            self._decide(Say(f"{text} A job's `linger` sets this time."))
