"""Stops a cluster in three waves. Each gets TERM, a grace period, then KILL.

1. All tasks but those below. One that saves on TERM still has the ps.
2. The checkpointer, whose last save thus sees the final state. It gets longer while it progresses.
3. The servers of shared state.
"""

from collections.abc import Callable

from tfcluster.launcher.policy.events import Decision, Say
from tfcluster.launcher.policy.records import TaskRecord
from tfcluster.launcher.policy.roster import Roster
from tfcluster.launcher.policy.timers import Timers
from tfcluster.names import CHECKPOINTER_TASK, STATE_TASK, job_of, list_tasks
from tfcluster.protocol.messages import Signal

_KILL_TIMEOUT = 10.0
_SAVE_START_TIMEOUT = 3.0  # for the last save to begin, however short the grace period
_PROGRESS_INTERVAL = 1.0
_UNCLAIMED = ""  # the agent's name for processes that it can tie to no task


class Shutdown:
    def __init__(
        self,
        roster: Roster,
        timers: Timers,
        grace: float,
        decide: Callable[[Decision], None],
        done: Callable[[], None],
    ) -> None:
        self._timers, self._grace, self._decide, self._done = timers, grace, decide, done
        last = [task for task in roster if job_of(task.name) == "ps" or task.name == STATE_TASK]
        checkpointer = [task for task in roster if task.name == CHECKPOINTER_TASK]
        first = [task for task in roster if task not in checkpointer + last]
        self._waves = [first, checkpointer, last]
        self._wave: list[TaskRecord] = []
        self._extended = self._over = False

    def advance(self) -> None:
        """To be called at the start, and whenever a task has no process left."""
        while not self._over and self._wave_is_over():
            if not self._waves:
                self._finish()
                return
            self._wave, self._extended = self._waves.pop(0), False
            self._signal("SIGTERM", [_UNCLAIMED] if len(self._waves) == 2 else [])
            saves = any(task.name == CHECKPOINTER_TASK and task.now.ready for task in self._wave)
            self._timers.set(
                "stop", max(self._grace, _SAVE_START_TIMEOUT * saves), self._out_of_grace
            )

    def kill_all(self) -> None:
        self._wave += [task for wave in self._waves for task in wave]
        self._waves.clear()
        self._kill()
        self.advance()

    def _wave_is_over(self) -> bool:
        while self._wave and self._wave[-1].now.cleared:  # so that none is looked at again
            self._wave.pop()
        return not self._wave

    def _out_of_grace(self) -> None:
        left = [task for task in self._wave if not task.now.cleared]
        names, now = list_tasks([task.name for task in left]), self._timers.now
        if any(task.now.running and task.now.busy_until > now for task in left):
            if not self._extended:
                self._decide(Say("The last checkpoint is still being saved. Waiting for it."))
            self._extended = True
            self._timers.set("stop", _PROGRESS_INTERVAL, self._out_of_grace)
            return
        why = "whose save makes no progress" if self._extended else f"{self._grace:g} s after TERM"
        self._decide(Say(f"Killing what is left of {names}, {why}."))
        self._kill()

    def _kill(self) -> None:
        for task in self._wave:
            task.now.forced = task.now.running
        self._signal("SIGKILL", [])
        self._timers.set("stop", _KILL_TIMEOUT, self._give_up)

    def _give_up(self) -> None:
        names = list_tasks([task.name for task in self._wave if not task.now.cleared])
        self._decide(Say(f"{names} did not end on KILL. Look for a hung disk or device driver."))
        self._wave = []
        self.advance()

    def _signal(self, name: str, others: list[str]) -> None:
        targets = [task for task in self._wave if not task.now.cleared]
        for task in targets:
            if task.now.running and task.now.ended_by is None:
                task.now.ended_by = "launcher"
        if targets or others:
            self._decide(Signal([task.name for task in targets] + others, name))

    def _finish(self) -> None:
        self._over = True
        self._timers.cancel("stop")
        self._done()
