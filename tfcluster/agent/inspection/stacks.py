"""Gets the Python stacks of tasks, or starts the debugger in them.

Both go through the probe, a thread in each Python process of a task (see `task/probe.py`).
"""

import contextlib
import os
import signal
import socket
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import psutil

from tfcluster.agent.processes.tasks import Tasks
from tfcluster.system.event_loop import EventLoop
from tfcluster.system.processes import cpu_seconds, describe, is_paused, send_signal

_INTERVAL = 0.1
_GIL_TIMEOUT = 1.5
_TIMEOUT = 2.5
_LONGEST_DUMP = 1 << 20
_DUMP_STACKS, _ATTACH_DEBUGGER = b"s", b"b"  # as the probe reads them


class Stacks:
    def __init__(self, loop: EventLoop, tasks: Tasks) -> None:
        self._loop, self._tasks = loop, tasks
        self._probes: dict[int, socket.socket] = {}
        self._dumps: dict[int, bytes] = {}
        self._busy = False

    def add_probe(self, pid: int, probe: socket.socket) -> None:
        """From here on, the connection carries faulthandler's text."""
        self._drop(pid)
        self._probes[pid] = probe
        self._loop.on_readable(probe.fileno(), partial(self._read, pid))

    def attach_debugger(self, tasks: list[str]) -> dict[str, str]:
        """Returns a reason for each task where that is not possible."""
        found, problems = self._tasks.processes(), {}
        for task in tasks:
            probed = [process for process in found[task] if process.pid in self._probes]
            if self._tasks.pending_fork_server(task) or task not in self._tasks.running:
                problems[task] = "(it is not running)"
            elif not probed:
                problems[task] = "(it runs no Python that tfcluster can reach)"
            elif is_paused(probed[0]):
                problems[task] = "(it is paused by SIGSTOP)"
            else:
                self._command(probed[0].pid, _ATTACH_DEBUGGER)
        return problems

    def dump(
        self, tasks: list[str], idle_only: bool, done: Callable[[dict[str, str]], None]
    ) -> None:
        """Answers with faulthandler's text, or a reason in brackets, for each task."""
        if self._busy:
            self._loop.later(_INTERVAL, partial(self.dump, tasks, idle_only, done))
            return
        self._busy = True
        found = self._tasks.processes()
        groups = {task: found[task] for task in tasks}
        for task in tasks:
            if fork_server := self._tasks.pending_fork_server(task):
                with contextlib.suppress(psutil.Error):
                    groups[task] = [psutil.Process(fork_server)]
        if idle_only:
            before = {task: cpu_seconds(group) for task, group in groups.items()}
            self._loop.later(3 * _INTERVAL, partial(self._dump_idle, groups, before, done))
        else:
            self._dump_all(groups, done)

    def _dump_idle(
        self,
        groups: dict[str, list[psutil.Process]],
        before: dict[str, float],
        done: Callable[[dict[str, str]], None],
    ) -> None:
        idle = {t: group for t, group in groups.items() if cpu_seconds(group) - before[t] < 0.025}
        self._dump_all(idle, done)

    def _dump_all(
        self, groups: dict[str, list[psutil.Process]], done: Callable[[dict[str, str]], None]
    ) -> None:
        self._dumps = {}
        reasons, asked = {}, []
        for task, group in groups.items():
            reasons[task] = "(no Python stack)"
            for process in group:
                if is_paused(process):
                    reasons[task] = "(paused by SIGSTOP)"
                elif process.pid in self._probes and process.pid not in self._dumps:
                    self._dumps[process.pid] = b""
                    self._command(process.pid, _DUMP_STACKS)
                    asked.append(process)
        began = time.monotonic()

        def collect(previous: dict[int, bytes]) -> None:
            # SIGURG has faulthandler read frames without the GIL, which can crash a thread that
            # runs Python code. So it goes only to a process whose probe has not answered, where
            # native code must be holding the GIL.
            if time.monotonic() > began + _GIL_TIMEOUT:
                send_signal([p for p in asked if not self._dumps[p.pid]], signal.SIGURG)
                asked.clear()
            complete = all(self._dumps.values()) and self._dumps == previous
            if not complete and time.monotonic() < began + _TIMEOUT:
                self._loop.later(_INTERVAL / 2, partial(collect, dict(self._dumps)))
                return
            self._busy = False
            done({task: self._text(group) or reasons[task] for task, group in groups.items()})

        collect({})

    def _command(self, pid: int, command: bytes) -> None:
        with contextlib.suppress(OSError):
            self._probes[pid].send(command)

    def _text(self, group: list[psutil.Process]) -> str:
        dumps = [self._dumps.get(process.pid) for process in group]
        text = b"\n".join(filter(None, dumps)).decode(errors="replace")
        unseen = Counter(" ".join(describe(p).split()) for p in group if not self._dumps.get(p.pid))
        return text and text + "".join(f"\nProcess {n} x {name}" for name, n in unseen.items())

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
