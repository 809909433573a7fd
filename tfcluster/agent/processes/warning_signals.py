"""Passes USR1 and USR2 on to this host's commands, unless their sender has reached them already."""

import signal
from collections.abc import Callable
from functools import partial

from tfcluster.agent.processes.tasks import Tasks
from tfcluster.names import CHECKPOINTER_TASK, list_tasks
from tfcluster.protocol.messages import TaskPlan
from tfcluster.system.event_loop import EventLoop
from tfcluster.system.processes import send_signal
from tfcluster.system.signals import has_handler

_WINDOW = 1.0  # seconds within which the copies of one signal come, by whichever way


class WarningSignals:
    """A sender may signal the launcher, the watchdog, both, or every process of the job.

    Only in the last case does the agent itself get the signal, and then so have the commands.
    """

    def __init__(
        self, loop: EventLoop, tasks: Tasks, plans: dict[str, TaskPlan], warn: Callable[[str], None]
    ) -> None:
        self._loop, self._tasks, self._plans, self._warn = loop, tasks, plans, warn
        self._reached_all: dict[int, bool] = {}
        """By signal, while its window is open."""

    def note(self, number: int, reached_all: bool = False) -> None:
        if number not in self._reached_all:
            self._loop.later(_WINDOW, partial(self._pass_on, number))
        self._reached_all[number] = reached_all or self._reached_all.get(number, False)

    def _pass_on(self, number: int) -> None:
        if self._reached_all.pop(number):
            return
        processes, missed = self._tasks.processes(), []
        for task, plan in self._plans.items():
            if task in self._tasks.running and plan.program and task != CHECKPOINTER_TASK:
                # It would kill any other, such as the shell around the script that is to save.
                catching = [each for each in processes[task] if has_handler(each.pid, number)]
                send_signal(catching, number)
                missed += [task] * (not catching)
        if missed:
            self._warn(
                f"{signal.Signals(number).name} was not passed on to {list_tasks(missed)}, where "
                "no process has a handler for it. To get it, install one as the command starts."
            )
