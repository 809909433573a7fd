"""The cost of one all-reduce, as a group does it within a host and between hosts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfcluster.bench import arguments, defaults
from tfcluster.bench.arguments import Values
from tfcluster.bench.payload import mismatch_in, vector
from tfcluster.bench.result import Metric, Result
from tfcluster.bench.testbed import Options, Testbed, sweep
from tfcluster.bench.timing import Durations, Timing, measure
from tfcluster.bench.units import parameter

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tfcluster.task.handle import Task

LATENCY = Metric("latency", "s", "lower")

_COPIES = 4  # the value, two results, and the check


def all_reduce(
    *,
    workers: Values | None = None,
    size: Values = defaults.ALL_REDUCE_SIZES,
    contenders: Values = defaults.ALL_REDUCE_CONTENDERS,
    **options: Unpack[Options],
) -> Result:
    """Seconds per sum of a float32 vector, when the workers go from one straight to the next."""
    bed = Testbed("all-reduce", **options)
    counts = bed.counts("workers", workers, "worker", defaults.ALL_REDUCE_WORKERS)
    sizes = arguments.sizes("size", size)
    names = arguments.choices("contenders", contenders, defaults.ALL_REDUCE_CONTENDERS)
    what = f"An all-reduce of {parameter('size', sizes[-1])} on {counts[-1]:,} workers"
    bed.require_memory(what, _COPIES * counts[-1] * sizes[-1], tasks=counts[-1])
    bed.expect(len(counts) * len(sizes) * len(names))
    with bed:
        for count in counts:
            for name in names:
                settings = {"transport": "grpc"} if name == "tfcluster-tcp" else {}
                with bed.launch({"worker": count}, **settings) as cluster:
                    for case in sweep(workers=[count], size=sizes):
                        timing = bed.time(cluster, case, name, _time_sum, case["size"] // 4)
                        bed.add(case, name, LATENCY, timing.latencies())
    return bed.result(workers=counts, size=sizes, contenders=names)


def _time_sum(task: Task, durations: Durations, length: int) -> Timing:
    group, value = task.group(), vector(length)
    timing = measure(task, lambda: group.all_reduce(value), durations, lockstep=True)
    timing.mismatch = mismatch_in([group.all_reduce(value)], length, group.size)
    return timing
