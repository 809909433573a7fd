"""How far each worker of a model has come, and waits for the others to come further."""

import logging
import time

import numpy as np

from tfcluster.errors import ClusterTimeout
from tfcluster.names import list_tasks
from tfcluster.sync import barrier
from tfcluster.sync.operations.activity import Waiting, WaitKind
from tfcluster.sync.values.arrays import Array
from tfcluster.training.site import Site

_SESSION = 1 << 40
_LONGEST_PAUSE = 0.05
_SIGNS_OF_LIFE = 10  # in each timeout
_TO_GO_ON = "Check that they still call sync(), and leave() when they are done."

_log = logging.getLogger("tfcluster")


class Clocks:
    """They are on the ps, so they outlast a worker's restart.

    A clock counts rounds in its low bits, and above them its session: how often the worker has
    left. So the workers can train again under the same name, and to have left is to be far ahead.
    """

    def __init__(self, site: Site) -> None:
        self._site, self._row = site, site.members.index(site.task)
        self._everyone = list(range(len(site.members)))
        self._clocks = site.variable(
            site.internal("clocks"), shape=len(site.members), dtype="int64"
        )
        self._own = int(self._clocks.read()[self._row])
        self._last_sign = time.monotonic()

    @property
    def session(self) -> int:
        return self._own // _SESSION

    @property
    def has_started(self) -> bool:
        """Whether this worker has ticked in its session."""
        return self._own % _SESSION > 0

    def tick(self) -> None:
        self._own += 1
        self._clocks.scatter_update([self._row], self._own)

    def show_life(self) -> None:
        """Ticks just often enough for those who wait. A tick costs more than a small round."""
        if time.monotonic() - self._last_sign > min(1, self._site.timeout / _SIGNS_OF_LIFE):
            self._last_sign = time.monotonic()
            self.tick()

    def stop_training(self) -> None:
        """Goes far ahead within its session, so that it holds nobody back and has not yet left."""
        self._own = self.session * _SESSION + _SESSION // 2
        self.tick()

    def enter(self, session: int) -> None:
        self._own = session * _SESSION
        self._clocks.scatter_update([self._row], self._own)

    def await_slowest(self, staleness: int) -> None:
        purpose = f"to come within {staleness} rounds"
        self._await(self._own - staleness, self._everyone, "staleness", purpose, _TO_GO_ON)

    def await_start(self, tasks: list[str]) -> None:
        rows = list(map(self._site.members.index, tasks))
        advice = "Check that all call fit equally often, with the same `name` and `among`."
        self._await(self.session * _SESSION + 1, rows, "start", "to start", advice)

    def await_end(self, session: int) -> None:
        """Waits until the others have left it. Those who are gone are then counted as having left.

        A worker that is back from an error is so in the next session, where the others will be.
        """
        others, goal = [row for row in self._everyone if row != self._row], (session + 1) * _SESSION
        clocks = self._await(goal, others, "finish", "to finish", _TO_GO_ON)
        if gone := [row for row in others if clocks[row] < goal]:
            self._clocks.scatter_update(gone, goal)

    def _await(
        self, goal: int, awaited: list[int], kind: WaitKind, purpose: str, advice: str
    ) -> Array:
        """The deadline starts anew whenever one of those that are awaited gets on."""
        site, now = self._site, self._site.peers.clock
        seen: Array | None = None
        since, pause, warned = now(), 0.001, False
        with Waiting(kind, site.name) as waiting:
            while True:
                clocks = self._clocks.read()
                rows = [row for row in awaited if clocks[row] < goal and self._may_go_on(row)]
                if not rows:
                    return clocks
                if seen is None or not np.array_equal(clocks[rows], seen[rows]):
                    seen, since = clocks, now()
                waited = now() - since
                waiting.on(site.members[row] for row in rows)
                text = f"{site.task} has waited {waited:.0f} s for {list_tasks(waiting.tasks)} "
                text += f'{purpose} in "{site.name}"'
                if waited > site.timeout:
                    raise ClusterTimeout(f"{text}. {advice}")
                if waited > barrier.SLOW_WAIT and not warned:
                    warned = True
                    _log.warning("%s.", text)
                time.sleep(pause)
                pause = min(1.5 * pause, _LONGEST_PAUSE)

    def _may_go_on(self, row: int) -> bool:
        state = self._site.peers[self._site.members[row]]
        return state.returning or not state.gone
