"""Finds out what this host's tasks use, and what they wait for."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import psutil

from tfcluster.agent.processes.tasks import Tasks
from tfcluster.agent.task_socket import TaskSocket
from tfcluster.protocol.messages import StatusQuery, StatusReply, TaskPlan
from tfcluster.system.event_loop import EventLoop
from tfcluster.system.processes import cpu_seconds, is_paused

_SPAN = 0.4  # over which the use of the processor is measured, and in which tasks may answer
_COUNT_TIMEOUT = 2.5  # a ps has to open a session before it can count its variables

Findings = dict[str, dict[str, Any]]


class Surveys:
    def __init__(self, loop: EventLoop, tasks: Tasks, board: TaskSocket) -> None:
        self._loop, self._tasks, self._board = loop, tasks, board
        self._answers: defaultdict[str, dict[int, StatusReply]] = defaultdict(dict)
        self._open = 0

    def on_answer(self, line: int, doing: StatusReply) -> None:
        if self._open:
            self._answers[doing.task][line] = doing

    def take(self, tasks: list[str], holders: list[str], done: Callable[[Findings], None]) -> None:
        """`holders` are the tasks that can say how much shared state they hold."""
        found, began = self._tasks.processes(), time.monotonic()
        before = {task: cpu_seconds(found[task]) for task in tasks}
        self._open += 1
        self._board.broadcast(StatusQuery(holdings=bool(holders)))

        def finish() -> None:
            span = time.monotonic() - began
            silent = [task for task in holders if not self._answers[task]]
            if span < _COUNT_TIMEOUT and not all(any(map(is_paused, found[t])) for t in silent):
                self._loop.later(_SPAN / 4, finish)
                return
            findings = {task: self._describe(task, found[task]) for task in tasks}
            for task, seen in findings.items():
                used = max(0, cpu_seconds(found[task]) - before[task])
                seen["cpu_percent"] = round(100 * used / span, 1)
            self._open -= 1
            if not self._open:
                self._answers.clear()
            done(findings)

        self._loop.later(_SPAN, finish)

    def _describe(self, task: str, group: list[psutil.Process]) -> dict[str, Any]:
        answers = self._answers[task].values()
        held = [doing.held_bytes for doing in answers if doing.held_bytes is not None]
        seen: dict[str, Any] = {
            "memory_bytes": 0,
            "waiting_for": [wait for doing in answers for wait in doing.waits],
            "held_bytes": max(held, default=None),
        }
        for process in group:
            with contextlib.suppress(psutil.Error):
                seen["memory_bytes"] += process.memory_info().rss
        if any(map(is_paused, group)):
            seen["state"] = "paused"
        return seen


def add_agents_view(
    findings: Findings,
    barrier_waits: dict[str, list[str]],
    plans: dict[str, TaskPlan],
    open_calls: dict[str, int],
) -> None:
    """Adds what neither the processes nor the tasks themselves can tell."""
    for task, seen in findings.items():
        seen["waiting_for"] += barrier_waits.get(task, ())
        gpus = plans[task].env.get("TFCLUSTER_GPUS") if task in plans else None
        seen["gpus"] = gpus.split(",") if gpus else []
        if task in open_calls:
            seen.setdefault("state", "running" if open_calls[task] else "idle")
