"""Asynchronous SGD: each worker adds its changes on the ps, and takes whatever is there."""

from tfcluster.training.round_counters import RoundCounters
from tfcluster.training.shared_weights import SharedWeights


class AsyncSGD:
    """Changes of trainable variables add up. Those of others, such as statistics, are averaged."""

    def __init__(
        self, weights: SharedWeights, counters: RoundCounters, workers: int, staleness: int | None
    ) -> None:
        self._weights, self._counters = weights, counters
        self._share, self._staleness = 1 / workers, staleness

    def sync(self) -> None:
        weights = self._weights
        change = weights.take_change(1, self._share)
        if self._staleness is None:  # so nothing is awaited between the push and the pull
            weights.load(weights.variable.add_and_read(change, donate=True))
            self._counters.tick_lazily()
            return
        weights.variable.donate_add(change)
        del change  # whose shared memory can then take the pull
        self._counters.tick()
        self._counters.await_slowest(self._staleness)
        weights.pull()

    def leave(self, gives: bool, averaged: bool = False) -> None:
        if gives:
            change = self._weights.take_change(self._share if averaged else 1, self._share)
            self._weights.variable.donate_add(change)
