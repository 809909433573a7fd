"""The cost of one barrier, through each of tfcluster's back ends and by polling a counter."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tfcluster.bench import arguments, defaults, stock
from tfcluster.bench.arguments import Values
from tfcluster.bench.result import Case, Metric, Result
from tfcluster.bench.testbed import Options, Testbed
from tfcluster.bench.timing import Action, Durations, Timing, measure

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tfcluster.task.handle import Task

LATENCY = Metric("latency", "s", "lower")

_CHECKED_ROUNDS = 20


def barrier(
    *,
    workers: Values | None = None,
    contenders: Values = defaults.BARRIER_CONTENDERS,
    **options: Unpack[Options],
) -> Result:
    """Seconds per barrier, when the workers go from one straight to the next."""
    bed = Testbed("barrier", **options)
    counts = bed.counts("workers", workers, "worker", defaults.BARRIER_WORKERS)
    names = arguments.choices("contenders", contenders, defaults.BARRIER_CONTENDERS)
    bed.require_memory(f"A barrier of {counts[-1]:,} workers", 0, tasks=counts[-1] + 1)
    bed.expect(len(counts) * len(names))
    with bed:
        for count in counts:
            case: Case = {"workers": count}
            with bed.launch({"ps": 1, "worker": count}) as cluster:
                for name in names:
                    timing = bed.time(cluster, case, name, _time_barrier, name)
                    bed.add(case, name, LATENCY, timing.latencies())
    return bed.result(workers=counts, contenders=names)


class _Counter:
    """A variable on the ps that starts at 0 once every worker has made its handle."""

    def __init__(self, task: Task, session: Any, name: str) -> None:
        import tensorflow as tf

        variable = stock.zeros(name, (), "int64")
        if task.is_chief:
            session.run(variable.initializer)
        self.increment = session.make_callable(tf.convert_to_tensor(variable.assign_add(1)))
        self.read = session.make_callable(variable.read_value())
        task.barrier("initialized").wait()


def _time_barrier(task: Task, durations: Durations, name: str) -> Timing:
    # On the ps's own server, a small step takes one round trip and no more.
    with stock.session_on(task, remote=True) as session:
        wait: Action
        if name == "polling":
            wait = _polling(_Counter(task, session, "polled"), task.world_size)
        else:
            wait = task.barrier("timed", via="server" if name == "server" else "auto").wait
        timing = measure(task, wait, durations, lockstep=True)
        arrivals = _Counter(task, session, "arrived")
        timing.mismatch = _find_early_pass(wait, arrivals, task.world_size)
    return timing


def _polling(counter: _Counter, members: int) -> Action:
    goal = 0

    def wait() -> None:
        nonlocal goal
        goal += members
        arrived = counter.increment()
        while arrived < goal:
            arrived = counter.read()

    return wait


def _find_early_pass(wait: Action, arrivals: _Counter, members: int) -> str | None:
    """Checks that nobody passes early. Not timed, since counting is slower than a barrier."""
    mismatch = None
    for number in range(1, _CHECKED_ROUNDS + 1):
        arrivals.increment()
        wait()
        if (missing := number * members - arrivals.read()) > 0:
            mismatch = f"a worker passed the barrier with {missing} arrivals still missing"
    return mismatch
