"""The workers that train one model: who is still there, and how far each has come."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tfcluster.errors import ClusterTimeout
from tfcluster.names import list_tasks
from tfcluster.peers import Peers
from tfcluster.sync import barrier
from tfcluster.sync.operations.activity import Waiting
from tfcluster.sync.values.arrays import Array

if TYPE_CHECKING:
    from tfcluster.sync.variable import Variable

_SESSION = 1 << 40
_LONGEST_PAUSE = 0.05

_log = logging.getLogger("tfcluster")


@dataclass(frozen=True)
class Site:
    """What training needs of the task that it runs in."""

    task: str
    peers: Peers
    timeout: float
    variable: "Callable[..., Variable]"
    barrier: Callable[[str, list[str]], barrier.Barrier]


class Rounds:
    """Meetings of the workers in lockstep. A leaver says so in a round, so all drop it at once."""

    def __init__(self, site: Site, name: str, members: list[str]) -> None:
        self._site, self._name = site, name
        self._barrier = site.barrier(name, members)

    def begin(self, intent: object) -> dict[str, Any]:
        return dict(zip(self._barrier.members, self._barrier.gather(intent), strict=True))

    def wait(self) -> None:
        self._barrier.wait()

    def drop(self, leavers: Sequence[str]) -> None:
        if leavers and self._site.task not in leavers:
            rest = [member for member in self._barrier.members if member not in leavers]
            self._barrier = self._site.barrier(self._name, rest)


class Clocks:
    """How far each worker has come. They are on the ps, so they outlast a worker's restart.

    A clock counts rounds in its low bits, and above them how often the worker has left. So a
    group can form again under the same name, and to have left is just to be far ahead.
    """

    def __init__(self, site: Site, name: str, members: list[str], label: str) -> None:
        self._site, self._members, self._label = site, members, label
        self._row = members.index(site.task)
        self._clocks = site.variable(name, shape=len(members), dtype="int64")
        self._own = int(self._clocks.read()[self._row])
        self.session = self._own // _SESSION

    def tick(self) -> None:
        self._own += 1
        self._set(self._own)

    def leave(self) -> None:
        self._set((self.session + 1) * _SESSION)

    def await_slowest(self, staleness: int) -> None:
        with Waiting("staleness", self._label) as waiting:
            self._await(self._own - staleness, f"to come within {staleness} rounds", waiting)

    def await_everyone(self) -> None:
        with Waiting("finish", self._label) as waiting:
            self._await((self.session + 1) * _SESSION, "to finish", waiting)

    def _set(self, clock: int) -> None:
        self._clocks.scatter_update([self._row], clock)

    def _await(self, goal: int, purpose: str, waiting: Waiting) -> None:
        """The deadline starts anew whenever one of those that are awaited gets on."""
        seen: Array | None = None
        now = self._site.peers.clock
        since, pause, warned = now(), 0.001, False
        while True:
            clocks = self._clocks.read()
            rows = [row for row in np.flatnonzero(clocks < goal).tolist() if self._may_go_on(row)]
            if not rows:
                return
            if seen is None or (clocks[rows] != seen[rows]).any():
                seen, since = clocks, now()
            waited = now() - since
            waiting.on(self._members[row] for row in rows)
            late = list_tasks(waiting.tasks)
            text = f"{self._site.task} has waited {waited:.0f} s for {late} {purpose}"
            text += f' in "{self._label}"'
            if waited > self._site.timeout:
                raise ClusterTimeout(
                    f"{text}. Check that they still call sync(), and leave() when they are done."
                )
            if waited > barrier.SLOW_WAIT and not warned:
                warned = True
                _log.warning("%s.", text)
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)

    def _may_go_on(self, row: int) -> bool:
        state = self._site.peers[self._members[row]]
        return state.returning or not state.gone
