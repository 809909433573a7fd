"""Injects a round's faults into the processes of a run."""

import contextlib
import json
import signal
import subprocess
import time

import psutil
from programs import TFCLUSTER
from soak.workload import WORKERS
from waiting import until

from tfcluster.system.processes import describe, is_alive

TIMEOUT = 200


class Injector:
    def __init__(self, run, name, sshd):
        """`sshd` is None for a run on this machine."""
        self.injected = []
        self._run, self._name, self._sshd = run, name, sshd
        self._launcher = psutil.Process(run.process.pid)
        self._tasks = {}

    def inject(self, faults):
        for fault in faults:
            self._await(fault.moment)
            time.sleep(fault.delay)  # the random moment, and no wait for a condition
            if fault.moment in ("tasks", "work") and ":" in fault.target:
                self._find_tasks()
            with contextlib.suppress(psutil.NoSuchProcess):
                if fault.target == "network":
                    self._partition(fault)
                elif (victim := self._find(fault.target)) and is_alive(victim):
                    self._hit(victim, fault)
        self._let_finish()

    def _hit(self, victim, fault):
        stops = fault.action in ("pause", "freeze")
        victim.send_signal(signal.SIGSTOP if stops else signal.Signals[fault.action])
        self.injected.append(fault)
        if fault.action == "pause":
            time.sleep(fault.seconds)
            victim.resume()

    def _partition(self, fault):
        self._sshd.network.cut_off(self._sshd.network["b"])
        self.injected.append(fault)
        if fault.action == "pause":
            time.sleep(fault.seconds)
            self._sshd.network.heal()

    def _await(self, moment):
        if moment == "stop":
            self._await("work")
            self._find_tasks()
            self._let_finish()
        files = {
            "start": [],
            "tasks": [],
            "work": ["straggling", *(f"working-{index}" for index in range(WORKERS))],
            "stop": ["stopping"],
        }[moment]

        def has_come():
            if self._run.process.poll() is not None:
                return True
            if moment == "tasks":
                return self._find_tasks()
            return all((self._run.folder / file).exists() for file in files)

        until(has_come, TIMEOUT, lambda: self._run.screen)

    def _let_finish(self):
        (self._run.folder / "finish").touch()

    def _find_tasks(self):
        """Returns whether the workers have processes yet."""
        command = [*(self._sshd.prefix if self._sshd else ()), *TFCLUSTER, "status", "--json"]
        status = subprocess.run([*command, self._name], capture_output=True, timeout=TIMEOUT).stdout
        if status:
            tasks = json.loads(status)["tasks"]
            own = {process.pid: process for process in (self._sshd or self._run).processes()}
            self._tasks = {name: own.get(task["pid"]) for name, task in tasks.items()}
        return bool(self._tasks.get("worker:0"))

    def _find(self, target):
        if target == "launcher":
            return self._launcher
        if ":" in target:
            return self._tasks.get(target)
        if target == "ssh":
            return next((p for p in self._launcher.children() if "b" in p.cmdline()), None)
        if self._sshd:
            there = [p for p in self._sshd.network["b"].processes() if "sshd" not in p.name()]
            watchdogs = [process for process in there if process.parent() not in there][:1]
            agents = [child for watchdog in watchdogs for child in watchdog.children()]
            return next(iter(watchdogs if target == "watchdog" else agents), None)
        watchdogs = self._launcher.children()
        agents = [p for w in watchdogs for p in w.children() if "tfcluster.agent" in describe(p)]
        below = [p for agent in agents for p in agent.children()]
        servers = [process for process in below if "fork_server" in describe(process)]
        return next(
            iter({"watchdog": watchdogs, "agent": agents, "fork server": servers}[target]), None
        )
