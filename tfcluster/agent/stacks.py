"""Collects the Python stacks of tasks through their probes."""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable
from functools import partial

import psutil

from tfcluster.agent.tasks import Tasks
from tfcluster.protocol.loop import Loop

_STEP = 0.1
_PATIENCE = 2.0
_LONGEST_DUMP = 1 << 20


class Stacks:
    def __init__(self, loop: Loop, tasks: Tasks) -> None:
        self._loop, self._tasks = loop, tasks
        self._probes: dict[int, socket.socket] = {}
        self._dumps: dict[int, bytes] = {}
        self._busy = False

    def add_probe(self, pid: int, probe: socket.socket) -> None:
        """From here on, the connection carries faulthandler's text."""
        self._drop(pid)
        self._probes[pid] = probe
        self._loop.on_readable(probe.fileno(), partial(self._read, pid))

    def dump(
        self, tasks: list[str], idle_only: bool, done: Callable[[dict[str, str]], None]
    ) -> None:
        """Answers with faulthandler's text, or a reason in brackets, for each task."""
        if self._busy:
            self._loop.later(_STEP, partial(self.dump, tasks, idle_only, done))
            return
        self._busy = True
        found = self._tasks.processes()
        groups = {task: found[task] for task in tasks}
        for task in tasks:
            if importer := self._tasks.importer_of(task):
                with contextlib.suppress(psutil.Error):
                    groups[task] = [psutil.Process(importer)]
        if idle_only:
            before = {task: _cpu_time(group) for task, group in groups.items()}
            self._loop.later(3 * _STEP, partial(self._ask_the_idle, groups, before, done))
        else:
            self._ask(groups, done)

    def _ask_the_idle(
        self,
        groups: dict[str, list[psutil.Process]],
        before: dict[str, float],
        done: Callable[[dict[str, str]], None],
    ) -> None:
        # faulthandler reads frames without the GIL, which can crash a thread that runs Python
        # code. A look that nobody asked for must not take that risk.
        idle = {t: group for t, group in groups.items() if _cpu_time(group) - before[t] < 0.025}
        self._ask(idle, done)

    def _ask(
        self, groups: dict[str, list[psutil.Process]], done: Callable[[dict[str, str]], None]
    ) -> None:
        self._dumps = {}
        reasons = {}
        for task, group in groups.items():
            reasons[task] = "(no Python stack)"
            for process in group:
                with contextlib.suppress(psutil.Error):
                    if process.status() == psutil.STATUS_STOPPED:
                        reasons[task] = "(paused by SIGSTOP)"
                    elif process.pid in self._probes and process.pid not in self._dumps:
                        self._dumps[process.pid] = b""
                        process.send_signal(signal.SIGURG)
        deadline = time.monotonic() + _PATIENCE

        def collect(previous: dict[int, bytes]) -> None:
            complete = all(self._dumps.values()) and self._dumps == previous
            if not complete and time.monotonic() < deadline:
                self._loop.later(_STEP / 2, partial(collect, dict(self._dumps)))
                return
            self._busy = False
            done({task: self._text(group) or reasons[task] for task, group in groups.items()})

        collect({})

    def _text(self, group: list[psutil.Process]) -> str:
        dumps = [self._dumps.get(process.pid) for process in group]
        return b"\n".join(filter(None, dumps)).decode(errors="replace")

    def _read(self, pid: int) -> None:
        try:
            data = os.read(self._probes[pid].fileno(), 1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._drop(pid)
        elif pid in self._dumps:
            self._dumps[pid] = (self._dumps[pid] + data)[:_LONGEST_DUMP]

    def _drop(self, pid: int) -> None:
        if probe := self._probes.pop(pid, None):
            self._loop.on_readable(probe.fileno(), None)
            probe.close()


def _cpu_time(group: list[psutil.Process]) -> float:
    total = 0.0
    for process in group:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total
