"""Torn reads and lost updates, while several workers add to one variable on several ps tasks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tfcluster.bench import arguments, defaults, stock
from tfcluster.bench.arguments import Values
from tfcluster.bench.payload import difference
from tfcluster.bench.result import Metric, Result
from tfcluster.bench.testbed import Options, Testbed, sweep
from tfcluster.bench.timing import Action, Durations, Timing, measure
from tfcluster.bench.units import describe
from tfcluster.errors import SpecError
from tfcluster.sync.values.arrays import Array

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tfcluster.client.cluster import Cluster
    from tfcluster.task.handle import Task

# Stock's shares change by chance from run to run, and any share of ours fails the run.
TORN = Metric("torn_reads", "%", None)
LOST = Metric("lost_updates", "%", None)
READS = Metric("reads", "1/s", "higher")
UPDATES = Metric("updates", "1/s", "higher")

_COPIES_PER_WORKER = 6
_HOT_ROWS = 64  # as in an embedding, a few rows get most updates
_LARGEST = 500_000_000  # with its indices, this still fits in one row operation


def consistency(
    *,
    workers: Values | None = None,
    ps: Values | None = None,
    size: Values = defaults.CONSISTENCY_SIZES,
    **options: Unpack[Options],
) -> Result:
    """The shares of reads that mix versions, and of additions to an element that get lost.

    Raises WrongValue if either is above zero for tfcluster.
    """
    options.setdefault("seconds", defaults.CONSISTENCY_SECONDS)
    bed = Testbed("consistency", **options)
    axes = {
        "workers": bed.counts("workers", workers, "worker", defaults.CONSISTENCY_WORKERS, least=2),
        "ps": bed.counts("ps", ps, "ps", defaults.CONSISTENCY_SHARDS),
        "size": arguments.sizes("size", size),
    }
    cases = list(sweep(**axes))
    largest = cases[-1]
    data = largest["size"] * largest["workers"] * _COPIES_PER_WORKER
    bed.require_memory(f"The case ({describe(largest)})", data, largest["workers"] + largest["ps"])
    if largest["size"] > _LARGEST:
        raise SpecError(f"size: This benchmark goes up to {describe({'size': _LARGEST})}.")
    bed.expect(len(cases) * 4)
    with bed:
        for case in cases:
            jobs = {"ps": case["ps"], "worker": case["workers"]}
            with bed.launch(jobs) as cluster:
                _run_case(bed, cluster, case, "tfcluster")
            with bed.launch(jobs, malloc="system") as cluster:
                _run_case(bed, cluster, case, "stock")
    return bed.result(**axes)


def _run_case(bed: Testbed, cluster: Cluster, case: dict[str, Any], name: str) -> None:
    dense, sparse = {**case, "op": "assign_add"}, {**case, "op": "scatter_add"}
    length = max(1, case["size"] // 8)
    rounds = bed.time(cluster, dense, name, _count_torn_reads, name, length).rounds
    bed.add(dense, name, TORN, [100 * each.notes[0] / each.steps[0] for each in rounds])
    bed.add(dense, name, READS, [each.steps[0] / each.seconds for each in rounds])
    bed.add(dense, name, UPDATES, [sum(each.steps[1:]) / each.seconds for each in rounds])
    timing = bed.time(cluster, sparse, name, _count_lost_updates, name, length)
    bed.add(sparse, name, LOST, [100 * each.notes[0] for each in timing.rounds])
    bed.add(sparse, name, UPDATES, timing.rates(1))


@dataclass(frozen=True)
class _Access:
    """To a vector of counters. `assign_add` adds one to each, `scatter_add` to `_hot_rows`."""

    assign_add: Action
    scatter_add: Action
    read: Callable[[], list[Array]]


def _hot_rows(length: int) -> Array:
    """`length` indices, which name a few rows all over the vector again and again."""
    hot = min(length, _HOT_ROWS)
    return np.arange(length) % hot * (length // hot)


def _shared(task: Task, name: str, length: int) -> _Access:
    variable = task.variable(name, shape=length, dtype="int64")
    ones = np.ones(length, np.int64)
    return _Access(
        partial(variable.assign_add, ones),
        partial(variable.scatter_add, _hot_rows(length), ones),
        lambda: [variable.read()],
    )


def _stock(task: Task, name: str, length: int) -> _Access:
    import tensorflow as tf

    shards, dense, sparse, reads = [], [], [], []
    hot = _hot_rows(length)
    with tf.Graph().as_default():
        session = task.session(config=stock.config())
        for index, cut in enumerate(stock.shards(length, len(task.cluster_spec["ps"]))):
            count, here = cut.stop - cut.start, hot[(cut.start <= hot) & (hot < cut.stop)]
            with tf.device(stock.own_device(task)):  # the update travels, as it does for tfcluster
                ones, rows, row_ones = (
                    stock.holding(session, "source", source).read_value()
                    for source in (np.ones(count, np.int64), here - cut.start, np.ones_like(here))
                )
            with tf.device(stock.ps_device(index)):
                shards.append(stock.zeros(f"{name}{index}", (count,), "int64"))
                dense.append(stock.add(shards[-1], ones))
                scatter = tf.raw_ops.ResourceScatterAdd
                sparse.append(scatter(resource=shards[-1].handle, indices=rows, updates=row_ones))
                value = shards[-1].read_value()
            with tf.device(stock.own_device(task)):
                reads.append(tf.identity(value))
    if task.is_chief:
        session.run([shard.initializer for shard in shards])
    return _Access(*(partial(session.run, outputs) for outputs in (dense, sparse, reads)))


_OPEN = {"tfcluster": _shared, "stock": _stock}


def _count_torn_reads(task: Task, durations: Durations, name: str, length: int) -> Timing:
    """The chief reads and the others add, so a whole read has only one value in it."""
    access = _OPEN[name](task, "dense", length)
    torn = [0]  # in each round

    def read() -> None:
        parts = access.read()
        torn[-1] += min(part.min() for part in parts) != max(part.max() for part in parts)

    def close_round(steps: int) -> int:
        torn.append(0)
        return int(torn[-2])

    step = read if task.is_chief else access.assign_add
    timing = measure(task, step, durations, note=close_round)
    if task.is_chief:
        timing.mismatch = difference(np.concatenate(access.read()), sum(timing.steps[1:]))
    if name == "tfcluster" and any(torn):
        timing.mismatch = f"{sum(torn):,} of {timing.steps[0]:,} reads mixed two versions"
    return timing


def _count_lost_updates(task: Task, durations: Durations, name: str, length: int) -> Timing:
    """All add to the same rows, and after each round the chief counts what arrived."""
    access = _OPEN[name](task, "sparse", length)
    totals = [0]

    def lost_share(steps: int) -> float | None:
        if not task.is_chief:
            return None
        totals.append(sum(int(part.sum()) for part in access.read()))
        return 1 - (totals[-1] - totals[-2]) / (steps * length)

    timing = measure(task, access.scatter_add, durations, note=lost_share)
    if task.is_chief:
        found = np.concatenate(access.read())
        full = np.bincount(_hot_rows(length), minlength=length) * sum(timing.steps)
        # Stock may lose updates, but it can neither lose all nor invent one.
        timing.mismatch = difference(
            found, full if name == "tfcluster" else found.clip(full > 0, full)
        )
    return timing
