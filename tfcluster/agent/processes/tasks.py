"""Starts this host's tasks, signals them, and reports when they end."""

import os
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import psutil

from tfcluster.agent.environment.interpreters import other_active_python
from tfcluster.agent.environment.variables import PACKAGE, early_variables, with_probe
from tfcluster.agent.processes.forks import ForkServer
from tfcluster.agent.processes.oom_watch import OomWatch
from tfcluster.agent.processes.spawn import spawn
from tfcluster.agent.processes.tree import NOBODY, Tree
from tfcluster.protocol.messages import (
    Cleared,
    Exited,
    Fork,
    Message,
    OtherPython,
    Output,
    Start,
    Started,
    TaskPlan,
)
from tfcluster.system.event_loop import EventLoop, Timer
from tfcluster.system.leftovers import folder_for, remove_leftovers
from tfcluster.system.processes import kill_all, peak_memory, send_signal

# With these a fork server could not find tfcluster or its probe, or would never end.
_UNFORKABLE_OPTIONS = set("IEPSi")
_MOST_IDLE_FORK_SERVERS = 4
# Removing temporary files blocks the loop, and so the heartbeats. What does not fit in this time is
# removed when the agent ends.
_REMOVAL_TIME = 0.5
_FRESH_RESIDENT = str(PACKAGE / "task" / "boot" / "resident.py")


class Tasks:
    """Reports `Started`, `Exited` and `Cleared` once each, in that order, for every start.

    `Started` is left out for a task that never gets a process.
    """

    def __init__(self, loop: EventLoop, report: Callable[[Message], None]) -> None:
        self.running: dict[str, int | None] = {}
        """The pid of each task that has not exited. None while it waits for a fork server."""
        self._loop, self._report = loop, report
        self._tree = Tree()
        self._children: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}
        self._fork_servers: dict[str, ForkServer] = {}
        self._uncleared: set[str] = set()
        self._last_signal: dict[str, int] = {}
        self._next_check: Timer | None = None
        self._oom = OomWatch(loop, self._not_killed_by_us)
        self._token = ""

    def start(
        self, plan: TaskPlan, start: Start, env: dict[str, str], workdir: str, output: int
    ) -> None:
        """Takes over the descriptor `output`."""
        task = start.task
        self.running[task] = None
        self._last_signal.pop(task, None)
        self._oom.begin(task)
        self._token = env["TFCLUSTER_AGENT"].rpartition("-")[2]  # its socket is named after it
        env = {**env, "TFCLUSTER_LEFTOVERS": folder_for(self._token)}
        if (start.argv or ["python"])[0] == "python" and (other := other_active_python(env)):
            self._report(OtherPython(task, sys.executable, *other))
        options = list(start.preload["options"]) if start.preload else []
        try:
            # TensorFlow has not been seen to use a GPU after a fork, though CUDA itself can.
            if not plan.gpus and (start.argv is None or (start.preload and _can_fork(options))):
                request = Fork(task, workdir, env, plan.server, start.preload)
                self._fork_server(options, env, workdir).fork(request, os.dup(output))
            else:
                argv = start.argv or ["python", _FRESH_RESIDENT, *["server"] * plan.server]
                child = spawn(argv, workdir, with_probe(env), output)
                self._children[child.pid] = (task, child)
                self._on_event(Started(task, child.pid))
        except (OSError, ValueError) as error:
            self._on_event(Output(task, f"tfcluster: {task} could not start: {error}\n".encode()))
            self._on_event(Exited(task, 127 if isinstance(error, FileNotFoundError) else 126))
        finally:
            os.close(output)

    def processes(self) -> defaultdict[str, list[psutil.Process]]:
        return self._tree.scan({server.process.pid for server in self._fork_servers.values()})

    def pending_fork_server(self, task: str) -> int | None:
        """The pid of the fork server that the task still waits for."""
        servers = self._fork_servers.values()
        return next((server.process.pid for server in servers if task in server.waiting), None)

    def signal(
        self, tasks: list[str], number: int, spare: Sequence[str] = ()
    ) -> list[psutil.Process]:
        """Signals every process of the tasks, except the main one of those in `spare`."""
        found = self.processes()
        targets = [process for task in tasks for process in found[task]]
        spared = {self.running.get(task) for task in spare}
        send_signal([process for process in targets if process.pid not in spared], number)
        if number == signal.SIGTERM:
            send_signal(targets, signal.SIGCONT)  # a paused task could not act on it
        for task in tasks:
            self._last_signal[task] = number
            if number in (signal.SIGTERM, signal.SIGKILL) and any(
                server.withdraw(task) for server in self._fork_servers.values()
            ):
                self._on_event(Exited(task, -number))
        self._check_soon()
        return targets

    def reap(self) -> None:
        """Collects every child that has ended: commands, fork servers and adopted orphans."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                break
            if not pid:
                break
            self._on_reaped(pid, os.waitstatus_to_exitcode(status), peak_memory(usage))
        self._check_soon()

    def kill_everything(self) -> None:
        """Kills every process of every task. The most recently used fork servers stay."""
        self.signal(list(self.running), signal.SIGKILL)
        kill_all(lambda: [process for group in self.processes().values() for process in group])
        for server in list(self._fork_servers.values())[:-_MOST_IDLE_FORK_SERVERS]:
            server.process.kill()
        self._check_cleared()
        if not self.running:
            remove_leftovers(self._token, seconds=_REMOVAL_TIME)

    def strays(self, residents: set[str]) -> dict[psutil.Process, str]:
        """The processes that outlived their command, or that a function left running."""
        return {
            process: task
            for task, group in self.processes().items()
            for process in group
            if task == NOBODY or task in residents or task not in self.running
            if process.pid != self.running.get(task)
        }

    def _fork_server(self, options: list[str], env: dict[str, str], workdir: str) -> ForkServer:
        options = [option for option in options if option != "-u" or not env["PYTHONUNBUFFERED"]]
        early = early_variables(env, workdir)
        key = repr((options, sorted(early.items())))
        server = self._fork_servers.pop(key, None)
        if server is None:
            # One BLAS thread: a child can add threads, but lowering the number would end none.
            own = {**env, **early, "OMP_NUM_THREADS": "1", "TFCLUSTER_TASK": NOBODY}
            own["TFCLUSTER_IMPORTS"] = os.environ.get("TFCLUSTER_IMPORTS", "")
            del own["TF_CONFIG"]
            server = ForkServer(self._loop, options, own, self._on_event)
        self._fork_servers[key] = server  # the most recently used is last
        return server

    def _not_killed_by_us(self) -> set[int]:
        spared = (task for task in self.running if self._last_signal.get(task) != signal.SIGKILL)
        pids = {self.running[task] for task in spared}
        # Fork servers count too: if the kernel kills one, its tasks must not be taken for victims.
        return {*filter(None, pids), *(s.process.pid for s in self._fork_servers.values())}

    def _on_reaped(self, pid: int, code: int, peak: int) -> None:
        if pid in self._children:
            task, child = self._children.pop(pid)
            child.returncode = code  # or Popen would wait for the pid again
            self._on_event(Exited(task, code, peak))
            return
        for key, server in list(self._fork_servers.items()):
            if server.process.pid == pid:
                server.process.returncode = code
                server.ended(code)
                del self._fork_servers[key]
                return
        for task in [task for task, main in self.running.items() if main == pid]:
            self._on_event(Output(task, b"tfcluster: this task died with its fork server.\n"))
            self._on_event(Exited(task, code, peak))

    def _on_event(self, event: Message) -> None:
        if isinstance(event, Started):
            self.running[event.task] = event.pid
            self._tree.leaders[event.pid] = event.task
            if event.task in self._last_signal:  # it was being forked when the signal came
                self.signal([event.task], self._last_signal[event.task])
        elif isinstance(event, Exited):
            if event.task not in self.running:
                return  # a dying fork server reported it, and then we adopted it
            self._oom.poll()
            pid = self.running.pop(event.task) or self.pending_fork_server(event.task)
            killed = pid if event.code == -signal.SIGKILL else None
            event = replace(event, oom=self._oom.end(event.task, killed))
            self._uncleared.add(event.task)
            self._check_soon()
        self._report(event)

    def _check_soon(self, seconds: float = 0) -> None:
        if self._next_check:
            self._next_check.cancel()
        self._next_check = self._loop.later(seconds, self._check_cleared)

    def _check_cleared(self) -> None:
        if not self._uncleared:
            return
        found = self.processes()
        if ended := {task for task in self._uncleared if not found[task]}:
            remove_leftovers(self._token, ended, _REMOVAL_TIME)
        for task in sorted(self._uncleared):
            if task in ended:
                self._uncleared.remove(task)
                self._tree.forget(task)
                self._report(Cleared(task))
            elif self._last_signal.get(task) == signal.SIGKILL:
                send_signal(found[task], signal.SIGKILL)  # forked since the last scan
        # The end of a task's last process raises SIGCHLD only where orphans can be adopted.
        if self._uncleared & self._last_signal.keys():
            self._check_soon(0.1)


def _can_fork(options: list[str]) -> bool:
    flags = (option[1:] for option in options if option[:1] == "-" and option[1:2] not in "WX-")
    return not _UNFORKABLE_OPTIONS.intersection("".join(flags))
