"""Tells which task each process below the agent belongs to."""

import contextlib
import os
from collections import defaultdict

import psutil

from tfcluster.system.processes import descendants, variable_of

NOBODY = ""


class Tree:
    """Only descendants of the agent are ever returned, so nothing else can be signalled."""

    def __init__(self) -> None:
        self.leaders: dict[int, str] = {}
        """The task of each main process, which also leads a session."""
        self._known: dict[psutil.Process, str] = {}

    def scan(self, fork_servers: set[int]) -> defaultdict[str, list[psutil.Process]]:
        """The live processes by task. A daemon that left no trace of its task is NOBODY's."""
        owners: dict[int, str] = {}
        found = defaultdict(list)
        for process in descendants():  # parents come before their children
            if process.pid in fork_servers:
                continue
            with contextlib.suppress(psutil.Error, OSError):
                owners[process.pid] = task = (
                    self.leaders.get(process.pid)
                    or self._known.get(process)
                    or owners.get(process.ppid())
                    or self.leaders.get(os.getsid(process.pid))
                    or variable_of(process, "TFCLUSTER_TASK")
                    or NOBODY
                )
                found[task].append(process)
        # Remembered, since a child in its own session cannot be traced once its parent dies.
        self._known = {process: task for task, group in found.items() for process in group}
        return found

    def forget(self, task: str) -> None:
        self.leaders = {pid: owner for pid, owner in self.leaders.items() if owner != task}
