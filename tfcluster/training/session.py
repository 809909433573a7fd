"""One worker's part in one `fit` with shared weights. The first of the workers is the chief.

1. **Start.** The chief supplies the weights, and notes what else the others need to begin. They
   wait for that. A worker that is restarted finds it done, and joins in.
2. **Train.** The chief notes its decisions around each epoch, and the others read them.
3. **End.** A callback may have put other weights in by now, such as the best ones. These are no
   change to add to the rest. The chief leaves last, and makes their mean the final weights.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tfcluster.errors import TFClusterError
from tfcluster.names import list_tasks
from tfcluster.tracing import spans
from tfcluster.training.archive import pack, unpack
from tfcluster.training.clocks import Clocks
from tfcluster.training.local_sgd import LocalSGD
from tfcluster.training.replica import choose_algorithm
from tfcluster.training.shared_weights import SharedWeights
from tfcluster.training.site import Site

_calls = Counter[str]()
_log = logging.getLogger("tfcluster")


class Decisions(NamedTuple):
    stops: float = False
    learning_rate: float = math.nan
    has_new_rate: float = False


class Session:
    def __init__(
        self, site: Site, variables: Iterable[Any], mode: str, staleness: int | None, call: int
    ) -> None:
        """`call` is a checksum that tells this call of `fit` from the script's others."""
        if not site.is_member:
            raise TFClusterError(
                f'{site.task} cannot train "{site.name}", whose workers are '
                f"{list_tasks(site.members) or 'nobody'}. Name it in `among`, on every worker."
            )
        self._site, self.chief, self.is_chief = site, site.members[0], site.task == site.members[0]
        self._weights, self._clocks = SharedWeights(site, variables), Clocks(site)
        _calls[site.name] += 1
        self._is_first_call = _calls[site.name] == 1
        record = site.variable(site.internal(f"{site.task}/{_calls[site.name]}"), np.full(2, -1))
        earlier_call, self._number = record.read().tolist()
        self.is_finished = (
            site.reruns_script and earlier_call == call and self._number < self._clocks.session
        )
        """Whether this worker got through it before it was restarted, and only has to catch up."""
        self.rounds: LocalSGD | None = None
        """In sync mode."""
        if not self.is_finished:
            self._algorithm = choose_algorithm(site, self._weights, self._clocks, mode, staleness)
            if isinstance(self._algorithm, LocalSGD):
                self.rounds = self._algorithm
                self.rounds.join()
            self._number = self._clocks.session
            record.assign([call, self._number])
        self._decisions = site.variable(site.internal("decisions"), np.array(Decisions(), float))

    def start(self, notes: Any, is_restored: bool) -> Any:
        """Pulls the weights, and returns the chief's `notes`, which are what an archive holds.

        In a process's first call, weights on the ps win over the chief's, since it may be resuming.
        Not so if the chief's are `is_restored` from a file of its own.
        """
        site, clocks, weights = self._site, self._clocks, self._weights
        is_new = not self.is_finished and not clocks.has_started
        if is_new and not self.is_chief:
            clocks.tick()
        if not self.is_finished and not self.is_chief:
            clocks.await_start([self.chief])
        weights.open()
        if is_new and self.is_chief:
            if is_restored or not self._is_first_call:
                clocks.await_start(site.members[1:])  # they have pulled the last of the old weights
                weights.variable.assign(weights.packing.pack())
            self._decisions.assign(Decisions())
            if site.has_variable(old_notes := site.internal(f"{self._number - 1}/notes")):
                site.variable(old_notes).delete()
        noted = site.variable(self._own("notes"), lambda: pack(notes)).read()
        if is_new and self.is_chief:
            clocks.tick()
        weights.pull()
        return unpack(noted)

    def sync(self) -> None:
        if not self.is_finished:
            with spans.span("sync", self._site.name):
                self._algorithm.sync()

    def end_steps(self, has_changes: bool) -> None:
        """Of an epoch. In sync mode it returns once every worker has come to the end of its own."""
        if self.rounds:
            self.rounds.meet(has_changes)
        elif has_changes:
            self.sync()

    def decide(self, own: Decisions) -> Decisions:
        """Returns the chief's. In async mode those are its latest, whichever epoch it is in."""
        if self.is_chief and not self.is_finished:
            self._decisions.assign(own)
        if self.rounds:
            self.rounds.meet()
        return own if self.is_chief else Decisions(*self._decisions.read().tolist())

    def end(self) -> None:
        """Returns once all have ended, with the same weights everywhere."""
        weights, clocks = self._weights, self._clocks
        if not self.is_finished:
            final = weights.packing.pack() if weights.has_changed() else None
            self._algorithm.leave(gives=False)
            if self.is_chief:
                clocks.stop_training()
                clocks.await_end(self._number)
                self._settle(final)
            elif final is not None:
                self._finals().assign_add(np.append(final, final.dtype.type(1)))
            clocks.enter(self._number + 1)
        clocks.await_end(self._number)
        weights.pull()

    def _settle(self, own: Any) -> None:
        total, count = own, 1
        if self._site.has_variable(self._own("finals")):
            others = self._finals().read()
            self._finals().delete()
            if own is None:
                _log.warning(
                    'Sync has dropped the weights of "%s" that a callback, such as EarlyStopping, '
                    "put in at the end on other workers but not on %s. Give it to that one too.",
                    self._site.name,
                    self.chief,
                )
            else:
                total, count = own + others[:-1], 1 + others[-1]
        if total is not None:
            self._weights.variable.assign(total / count)

    def _finals(self) -> Any:
        """The sum of the other workers' final weights, and then their number."""
        packing = self._weights.packing
        return self._site.variable(self._own("finals"), shape=packing.size + 1, dtype=packing.dtype)

    def _own(self, key: str) -> str:
        return self._site.internal(f"{self._number}/{key}")
