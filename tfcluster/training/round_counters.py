"""How far each worker of a model has come, and waits for the others to come further."""

import logging
import math
import time

import numpy as np

from tfcluster.errors import ClusterTimeout
from tfcluster.names import list_tasks
from tfcluster.sync import barrier
from tfcluster.sync.operations.activity import Waiting, WaitKind
from tfcluster.sync.values.arrays import Array
from tfcluster.training.context import TrainingContext

_SESSION = 1 << 40
_LONGEST_PAUSE = 0.05
_LAZY_PERIOD = 0.1
_TO_GO_ON = "Check that they still call sync(), and leave() when they are done."

_log = logging.getLogger("tfcluster")


class RoundCounters:
    """One counter for each worker. They are on the ps, so they outlast a worker's restart.

    A counter has rounds in its low bits, and above them the session: how often the worker has left.
    Leaving moves it to the next session, far ahead, so nobody waits for that worker any more, and
    all can train again under the same name.
    """

    def __init__(self, context: TrainingContext) -> None:
        self._context, self._row = context, context.members.index(context.task)
        self._everyone = list(range(len(context.members)))
        self._counters = context.variable(
            context.internal("counters"), shape=len(context.members), dtype="int64"
        )
        self._own = int(self._counters.read()[self._row])
        self._last_told = -math.inf

    @property
    def session(self) -> int:
        return self._own // _SESSION

    @property
    def has_started(self) -> bool:
        """Whether this worker has ticked in its session."""
        return self._own % _SESSION > 0

    def tick(self) -> None:
        self._own += 1
        self._counters.scatter_update([self._row], self._own)

    def tick_lazily(self) -> None:
        """Tells the ps only now and then, since that takes as long as a small round.

        It is for rounds whose exact count nobody waits for. Waiters need only see it move.
        """
        if time.monotonic() - self._last_told > _LAZY_PERIOD:
            self._last_told = time.monotonic()
            self.tick()
        else:
            self._own += 1

    def stop_training(self) -> None:
        """Goes far ahead within its session, so that it holds nobody back and has not yet left."""
        self._own = self.session * _SESSION + _SESSION // 2
        self.tick()

    def enter(self, session: int) -> None:
        self._own = session * _SESSION
        self._counters.scatter_update([self._row], self._own)

    def await_slowest(self, staleness: int) -> None:
        purpose = f"to come within {staleness} rounds"
        self._await(self._own - staleness, self._everyone, "staleness", purpose, _TO_GO_ON)

    def await_start(self, tasks: list[str]) -> None:
        rows = list(map(self._context.members.index, tasks))
        advice = "Check that all call fit equally often, with the same `name` and `among`."
        self._await(self.session * _SESSION + 1, rows, "start", "to start", advice)

    def await_end(self, session: int) -> None:
        """Waits until the others have left it. Those who are gone are then counted as having left.

        So a worker that comes back after an error starts in the next session, as the others do.
        """
        others, goal = [row for row in self._everyone if row != self._row], (session + 1) * _SESSION
        counters = self._await(goal, others, "finish", "to finish", _TO_GO_ON)
        if gone := [row for row in others if counters[row] < goal]:
            self._counters.scatter_update(gone, goal)

    def _await(
        self, goal: int, awaited: list[int], kind: WaitKind, purpose: str, advice: str
    ) -> Array:
        """The deadline starts anew whenever one of those that are awaited gets on."""
        context, now = self._context, self._context.peers.clock
        seen: Array | None = None
        since, pause, warned = now(), 0.001, False
        with Waiting(kind, context.name) as waiting:
            while True:
                counters = self._counters.read()
                rows = [row for row in awaited if counters[row] < goal and self._may_go_on(row)]
                if not rows:
                    return counters
                if seen is None or not np.array_equal(counters[rows], seen[rows]):
                    seen, since = counters, now()
                waited = now() - since
                waiting.on(context.members[row] for row in rows)
                text = f"{context.task} has waited {waited:.0f} s for {list_tasks(waiting.tasks)} "
                text += f'{purpose} in "{context.name}"'
                if waited > context.timeout:
                    raise ClusterTimeout(f"{text}. {advice}")
                if waited > barrier.SLOW_WAIT and not warned:
                    warned = True
                    _log.warning("%s.", text)
                time.sleep(pause)
                pause = min(1.5 * pause, _LONGEST_PAUSE)

    def _may_go_on(self, row: int) -> bool:
        state = self._context.peers[self._context.members[row]]
        return state.returning or not state.gone
