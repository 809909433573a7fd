"""What a task knows of whether the others are alive.

This is where orchestration meets synchronization: the launcher's peer updates are written here, and
barriers, locks and variables read them. On a cluster that something else started no update ever
comes, so every task seems alive and only deadlines end a wait.
"""

import os
from dataclasses import dataclass
from typing import NamedTuple

from tfcluster.clock import Clock
from tfcluster.names import VISITOR, log_name

# A task whose function raised counts as gone until it is sent its next function. A caller that
# sends functions task by task needs a moment for that, so a barrier waits this long for it.
RETURN_TIMEOUT = 1.0


class Owner(NamedTuple):
    """The process that holds something on the servers, so that others can tell when it has died."""

    task: str
    attempt: int
    child: str = ""
    """For a child of the task's main process, the name that peer updates give it."""


@dataclass(frozen=True)
class PeerState:
    attempt: int = 0
    """How often its process has been restarted."""
    alive: bool = True
    """Whether the process of that attempt runs, or is starting."""
    gone: bool = False
    """It is dead, or its last function raised and it has been sent no other."""
    departures: int = 0
    """How often it has gone. This reveals a task that left and came back between two reads."""
    reason: str = ""
    """How it last went, to follow its name: "was killed by SIGKILL", "raised ValueError: x"."""
    returning: bool = False
    """It is dead, and about to be restarted."""
    lost_state: bool = False
    """It was restarted alone, after some task had begun to use shared state."""
    log: str = ""
    """The path of its log."""


class Peers:
    """The latest state of each task. Safe to use from any thread."""

    def __init__(self, logs: str = "") -> None:
        """`logs` is the folder of the tasks' logs, whose paths then need no peer update."""
        self.clock = Clock()
        """For every deadline of a wait on another task."""
        self._logs = logs
        self._states: dict[str, PeerState] = {}

    def __getitem__(self, task: str) -> PeerState:
        if state := self._states.get(task):
            return state
        has_log = self._logs and not task.startswith(VISITOR)
        log = os.path.join(self._logs, log_name(task)) if has_log else ""
        return self._states.setdefault(task, PeerState(log=log))

    def update(self, task: str, state: PeerState) -> None:
        self._states[task] = state
