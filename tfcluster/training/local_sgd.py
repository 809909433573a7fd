"""Local SGD: workers take steps of their own, and then average their changes in a round.

1. Each says what it has come for. Those who leave are dropped, by all in the same round.
2. The changes are summed by a collective.
3. The first worker adds that sum on the ps, as one update. So a checkpoint or an evaluator sees
   all of a round or none of it.
4. All pull. Small weights come back with that update instead, and the first worker passes them on.
"""

import hashlib
from collections.abc import Collection, Sequence
from enum import IntEnum
from itertools import zip_longest
from typing import Any

import numpy as np

from tfcluster.errors import BarrierBroken, TFClusterError
from tfcluster.training.context import TrainingContext
from tfcluster.training.data_parallel import DataParallel
from tfcluster.training.round_counters import RoundCounters
from tfcluster.training.shared_weights import SharedWeights

_PULLED_BYTES = 1 << 20
"""From this size on, each worker pulls the new weights from the ps by itself."""


class Intent(IntEnum):
    SYNC = 1
    MEAN = 2
    MEET = 3
    LEAVE = 4
    JOIN = 5


_CALLS = {Intent.SYNC: "sync", Intent.MEET: "sync", Intent.MEAN: "mean"}

Intents = dict[str, tuple[Intent, int]]
"""Each with a number: whether it gives a change, the digest of its gradients, or its session."""


class LocalSGD:
    def __init__(
        self, context: TrainingContext, weights: SharedWeights, counters: RoundCounters
    ) -> None:
        self._context, self._weights, self._counters = context, weights, counters
        self._workers = self._connect(context.members)

    def join(self) -> None:
        """Meets all members in a session that none has begun, whatever became of the last one."""
        counters = self._counters
        while True:  # others may still be in the last one, which this ends for them
            intents = self._exchange(Intent.JOIN, counters.session + counters.has_started)
            if all(intent == Intent.JOIN for intent, _ in intents.values()):
                counters.enter(max(session for _, session in intents.values()))
                return

    def sync(self) -> None:
        self._round(Intent.SYNC, gives=True)

    def meet(self, gives: bool = False) -> None:
        """Follows the rounds of the others, until all have come here or left."""
        while Intent.SYNC in self._round(Intent.MEET, gives):
            gives = False

    def leave(self, gives: bool, averaged: bool = False) -> None:
        self._round(Intent.LEAVE, gives and self._weights.has_changed())

    def mean(self, gradients: Sequence[Any]) -> list[Any]:
        """Returns the workers' mean of each gradient that is not None."""
        kinds = [
            "None" if each is None else f"{each.dtype.name} {each.shape}" for each in gradients
        ]
        digest = hashlib.blake2b("\n".join(kinds).encode(), digest_size=7).digest()
        intents = self._begin(Intent.MEAN, int.from_bytes(digest, "little"))
        staying = self._drop_leavers(intents)
        if len({intents[task] for task in staying}) > 1:
            raise _gradient_mismatch(dict(zip(staying, self._workers.gather(kinds), strict=True)))
        given = [each for each in gradients if each is not None]
        return list(self._workers.group.all_reduce(given, "mean"))

    def _round(self, own: Intent, gives: bool) -> Collection[Intent]:
        intents = self._begin(own, gives)
        found = {intent for intent, _ in intents.values()}
        # Where the others exchange gradients, they have all that a leaver has learnt.
        if Intent.MEAN not in found and (givers := sum(gave for _, gave in intents.values())):
            self._average(1 / givers if gives else 0, loads=own != Intent.LEAVE)
        self._drop_leavers(intents)
        return found

    def _average(self, share: float, loads: bool) -> None:
        workers, weights, packing = self._workers, self._weights, self._weights.packing
        own = weights.take_change(share, share) if share else np.zeros(packing.size, packing.dtype)
        total, result = workers.group.all_reduce(own), None
        del own
        is_small = total.nbytes < _PULLED_BYTES
        with workers.failing_together():
            if workers.is_source:
                with workers.group.busy():  # so that a ps which is stuck is blamed, and not this
                    if is_small:
                        result = weights.variable.add_and_read(total, donate=True)
                    else:
                        weights.variable.donate_add(total)
            del total
            result = workers.broadcast_arrays(result) if is_small else None
        if loads:
            weights.load(weights.variable.read() if result is None else result)

    def _begin(self, own: Intent, number: int) -> Intents:
        if self._workers.is_source:
            with self._workers.group.busy():
                self._counters.tick_lazily()
        intents, name = self._exchange(own, number), self._context.name
        if joiners := [task for task, (intent, _) in intents.items() if intent == Intent.JOIN]:
            raise BarrierBroken(
                f'The training of "{name}" broke, since {joiners[0]} has given up this fit and '
                "begun another. Call fit again here too.",
                missing=joiners,
            )
        calls = {task: _CALLS[intent] for task, (intent, _) in intents.items() if intent in _CALLS}
        if len(set(calls.values())) > 1:
            told = ", ".join(f"{task} called {call}()" for task, call in calls.items())
            raise TFClusterError(f'The workers of "{name}" are out of step: {told}.')
        return intents

    def _exchange(self, own: Intent, number: int) -> Intents:
        rows = self._workers.gather_numbers([own, number])
        pairs = zip(self._workers.group.members, rows, strict=True)
        return {task: (Intent(intent), theirs) for task, (intent, theirs) in pairs}

    def _drop_leavers(self, intents: Intents) -> list[str]:
        """Returns those who stay. Later rounds are among them alone."""
        staying = [task for task, (intent, _) in intents.items() if intent != Intent.LEAVE]
        if self._context.task in staying and len(staying) < len(intents):
            self._workers = self._connect(staying)
        return staying

    def _connect(self, members: list[str]) -> DataParallel:
        name = self._context.name
        return DataParallel(self._context.group(members, f"{name} round"), f'A round of "{name}"')


def _gradient_mismatch(signatures: dict[str, list[str]]) -> ValueError:
    (first, expected), *others = signatures.items()
    task, number, ours, theirs = next(
        (task, number, ours, theirs)
        for task, kinds in others
        for number, (ours, theirs) in enumerate(zip_longest(kinds, expected, fillvalue="missing"))
        if ours != theirs
    )
    return ValueError(
        f"Gradient {number} is {ours} on {task}, but {theirs} on {first}. "
        "Every worker must pass the gradients of the same variables."
    )
