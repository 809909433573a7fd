"""Watches the `start` and `run` timeouts, and gets the stacks that explain them."""

import itertools
from collections.abc import Callable
from functools import partial

from tfcluster.launcher.alarms import Alarms
from tfcluster.launcher.diagnosis import PS_UNDER_MIRRORED, waits_in_mirrored_strategy
from tfcluster.launcher.events import Decision, Inspect, Say
from tfcluster.launcher.records import Outcome
from tfcluster.launcher.roster import Roster
from tfcluster.names import list_tasks
from tfcluster.spec import Spec

TIMED_OUT = 124
_INSPECTION_PATIENCE = 5.0
_FIRST_CHECK = 20.0
_LAST_CHECKS = 3

Stacks = dict[str, str]


class Deadlines:
    def __init__(
        self,
        spec: Spec,
        roster: Roster,
        alarms: Alarms,
        decide: Callable[[Decision], None],
        conclude: Callable[[Outcome], None],
    ) -> None:
        self._spec, self._roster, self._alarms = spec, roster, alarms
        self._decide, self._conclude = decide, conclude
        self._inspections: dict[int, Callable[[Stacks], None]] = {}
        self._numbers = itertools.count()

    def watch_run(self) -> None:
        if self._spec.timeouts.run is not None:
            self._alarms.set("run", self._spec.timeouts.run, self._run_is_over)

    def watch_start(self) -> None:
        self._alarms.set("start", self._spec.timeouts.start, self._start_is_over)
        if self._may_hang_on_ps() and self._spec.timeouts.start > _FIRST_CHECK:
            self._alarms.set("check", _FIRST_CHECK, partial(self._check_mirrored, self._warn))

    def on_stacks(self, number: int, stacks: Stacks) -> None:
        self._inspections.pop(number)(stacks)

    def _start_is_over(self) -> None:
        late = [task.name for task in self._roster if task.now.running and not task.now.ready]
        if late:
            self._expire("start", "not ready", late, late)
        elif self._may_hang_on_ps():
            self._time_out_if_stuck(_LAST_CHECKS)

    def _time_out_if_stuck(self, checks: int) -> None:
        """More than once, since a task that happens to be busy is not looked at."""
        self._check_mirrored(lambda stuck: self._time_out("start", "not ready", [*stuck], stuck))
        if checks > 1:
            again = partial(self._time_out_if_stuck, checks - 1)
            self._alarms.set("check", _INSPECTION_PATIENCE, again)

    def _run_is_over(self) -> None:
        running = [task.name for task in self._roster if task.now.running]
        late = [task.name for task in self._roster if task.waited_for and not task.done]
        self._expire("run", "not done", late or running, running)

    def _may_hang_on_ps(self) -> bool:
        jobs = self._spec.jobs
        return "ps" in jobs and "worker" in jobs and jobs["worker"].command is not None

    def _check_mirrored(self, then: Callable[[Stacks], None]) -> None:
        """A command counts as ready once it runs, so this hang would have no deadline."""

        def look(stacks: Stacks) -> None:
            if stuck := {t: text for t, text in stacks.items() if waits_in_mirrored_strategy(text)}:
                then(stuck)

        commands = [task.name for task in self._roster if task.now.running and not task.resident]
        self._inspect(commands, look, idle_only=True)

    def _warn(self, stuck: Stacks) -> None:
        self._decide(Say(f"{list_tasks([*stuck])} cannot get started. {PS_UNDER_MIRRORED}"))

    def _inspect(
        self, tasks: list[str], then: Callable[[Stacks], None], idle_only: bool = False
    ) -> None:
        number = next(self._numbers)
        self._inspections[number] = then
        self._decide(Inspect(number, tasks, idle_only))

    def _expire(self, which: str, state: str, late: list[str], inspected: list[str]) -> None:
        time_out = partial(self._time_out, which, state, late)
        self._inspect(inspected, time_out)
        self._alarms.set(which, _INSPECTION_PATIENCE, partial(time_out, {}))

    def _time_out(self, which: str, state: str, late: list[str], stacks: Stacks) -> None:
        seconds = getattr(self._spec.timeouts, which)
        headline = (
            f"Timed out after {seconds:g} s: {list_tasks(late)} "
            f"{'was' if len(late) == 1 else 'were'} {state}. "
            f"If more time is all it takes, raise timeouts.{which}."
        )
        self._conclude(Outcome("timed_out", TIMED_OUT, late[0] if late else None, headline, stacks))
