"""Forwards SIGUSR1 and SIGUSR2 to this host's commands, unless the sender has signalled them too.

Schedulers send these signals as a warning that the job is about to end.
"""

import signal
from collections.abc import Callable
from functools import partial

from tfcluster.agent.processes.tasks import Tasks
from tfcluster.names import CHECKPOINTER_TASK, list_tasks
from tfcluster.protocol.messages import TaskPlan
from tfcluster.system.event_loop import EventLoop
from tfcluster.system.processes import send_signal
from tfcluster.system.signals import has_handler

_MERGE_TIME = 1.0  # copies of a signal that arrive within these seconds, by any route, count as one


class WarningSignals:
    """A sender may signal the launcher, the watchdog, both, or every process of the job.

    Only in the last case does the agent itself get the signal, and then so have the commands.
    """

    def __init__(
        self, loop: EventLoop, tasks: Tasks, plans: dict[str, TaskPlan], warn: Callable[[str], None]
    ) -> None:
        self._loop, self._tasks, self._plans, self._warn = loop, tasks, plans, warn
        self._reached_all: dict[int, bool] = {}
        """For each signal that waits to be forwarded, whether the commands have got it already."""

    def note(self, number: int, reached_all: bool = False) -> None:
        if number not in self._reached_all:
            self._loop.later(_MERGE_TIME, partial(self._forward, number))
        self._reached_all[number] = reached_all or self._reached_all.get(number, False)

    def _forward(self, number: int) -> None:
        if self._reached_all.pop(number):
            return
        processes, missed = self._tasks.processes(), []
        for task, plan in self._plans.items():
            if task in self._tasks.running and plan.program and task != CHECKPOINTER_TASK:
                # It would kill a process without a handler, such as the shell around the script.
                catching = [each for each in processes[task] if has_handler(each.pid, number)]
                send_signal(catching, number)
                missed += [task] * (not catching)
        if missed:
            self._warn(
                f"{signal.Signals(number).name} was not passed on to {list_tasks(missed)}, where "
                "no process has a handler for it. To get it, install one as the command starts."
            )
