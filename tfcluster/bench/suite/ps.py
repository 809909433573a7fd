"""W workers push to and pull from one variable on P parameter servers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tfcluster.bench import arguments, defaults, memory, stock
from tfcluster.bench.arguments import Values
from tfcluster.bench.payload import mismatch_in
from tfcluster.bench.ps_clients import NumpyClient, PsClient, SharedClient, VariableClient
from tfcluster.bench.result import Metric, Result
from tfcluster.bench.testbed import Options, Testbed, sweep
from tfcluster.bench.timing import Durations, Timing, measure
from tfcluster.bench.units import describe
from tfcluster.errors import SpecError

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tfcluster.task.handle import Task

AGGREGATE = Metric("aggregate", "B/s", "higher")
PER_WORKER = Metric("per_worker", "B/s", "higher")
BYTES_PER_PS = Metric("bytes_per_ps", "B", None)
PEAK_MEMORY = Metric("ps_peak_memory", "B", "lower")


@dataclass(frozen=True)
class _Variant:
    client: type[PsClient]
    in_flight: int
    """How many copies of the variable each worker can have in transit."""
    settings: dict[str, str] = field(default_factory=dict)


_CONTENDERS = {
    "tfcluster": _Variant(SharedClient, 0),
    "tfcluster-grpc": _Variant(SharedClient, 1, {"transport": "grpc"}),
    # "auto" may tune the allocator, which stock TensorFlow does not.
    "stock": _Variant(VariableClient, 2, {"malloc": "system"}),
    "stock-numpy": _Variant(NumpyClient, 2, {"malloc": "system"}),
    "stock-tcmalloc": _Variant(VariableClient, 2, {"malloc": "tcmalloc"}),
    "stock-numpy-tcmalloc": _Variant(NumpyClient, 2, {"malloc": "tcmalloc"}),
}


def ps(
    *,
    workers: Values | None = None,
    ps: Values | None = None,
    size: Values = defaults.PS_SIZES,
    op: Values = defaults.PS_OPS,
    contenders: Values = defaults.PS_CONTENDERS,
    tcmalloc: bool = False,
    **options: Unpack[Options],
) -> Result:
    """Rates of pushes (additions) and pulls (reads), and the memory of each ps.

    `tcmalloc` adds each stock contender once more, with that allocator.
    """
    bed = Testbed("ps", **options)
    axes = {
        "workers": bed.counts("workers", workers, "worker", defaults.PS_WORKERS),
        "ps": bed.counts("ps", ps, "ps", defaults.PS_SHARDS),
        "size": arguments.sizes("size", size),
    }
    ops = arguments.choices("op", op, defaults.PS_OPS)
    names = _chosen(contenders, tcmalloc)
    cases = list(sweep(**axes))
    for name in names:
        _check_limits(bed, axes, ops, name)
    with bed:
        bed.expect(len(cases) * len(names) * len(ops))
        if any(name.endswith("tcmalloc") for name in names):
            # A missing library should fail now. The import is kept for the real clusters.
            bed.launch({"ps": 1}, malloc="tcmalloc").close()
        for case in cases:
            for name in names:
                _run_case(bed, case, ops, name)
    return bed.result(**axes, op=ops, contenders=names)


def _chosen(contenders: Values, tcmalloc: bool) -> list[str]:
    names = arguments.choices("contenders", contenders, defaults.PS_ALL_CONTENDERS)
    if not tcmalloc:
        return names
    with_tcmalloc = [f"{name}-tcmalloc" for name in names if f"{name}-tcmalloc" in _CONTENDERS]
    if not with_tcmalloc:
        raise SpecError("tcmalloc: It applies to stock and stock-numpy. Add one to the contenders.")
    return arguments.choices("contenders", names + with_tcmalloc, defaults.PS_ALL_CONTENDERS)


def _check_limits(bed: Testbed, axes: dict[str, list[int]], ops: list[str], name: str) -> None:
    contender, largest = _CONTENDERS[name], {key: max(values) for key, values in axes.items()}
    per_worker = 1 + (ops != ["push"]) + contender.in_flight
    # The variable, an older version that is being read, and the value that is checked.
    copies = 3 + largest["workers"] * per_worker
    tasks = largest["workers"] + largest["ps"]
    bed.require_memory(f"{name} ({describe(largest)})", copies * largest["size"], tasks)
    if contender.client is not SharedClient:
        advice = "Use more ps tasks, or only tfcluster's contenders."
        stock.check_tensor(largest["size"] // min(axes["ps"]), advice)


def _run_case(bed: Testbed, case: dict[str, Any], ops: list[str], name: str) -> None:
    contender = _CONTENDERS[name]
    # A cluster of its own, so that no memory of an earlier case is left to be reused.
    with bed.launch({"ps": case["ps"], "worker": case["workers"]}, **contender.settings) as cluster:
        cluster.run(_watch_memory, on="ps")
        cluster.run(_connect, contender.client, case["size"] // 4)
        for op in ops:
            timed = {**case, "op": op}
            timing = bed.time(cluster, timed, name, _time_op, op)
            moved = case["size"] * (2 if op == "both" else 1)
            own_rates = [
                steps * moved / busy
                for each in timing.rounds
                for steps, busy in zip(each.steps, each.busy, strict=True)
            ]
            bed.add(timed, name, AGGREGATE, timing.rates(moved))
            bed.add(timed, name, PER_WORKER, own_rates)
        peaks = cluster.run(_peak_memory, on="ps")
        bed.add(case, name, BYTES_PER_PS, cluster.run(_bytes_per_ps, on="worker:0")[0])
        bed.add(case, name, PEAK_MEMORY, peaks)


def _watch_memory(task: Task) -> None:
    task.state["peak"] = memory.Peak()


def _peak_memory(task: Task) -> int:
    return int(task.state["peak"].stop())


def _connect(task: Task, kind: type[PsClient], length: int) -> None:
    task.state.update(client=kind(task, length), pushes=0)


def _bytes_per_ps(task: Task) -> list[int]:
    client: PsClient = task.state["client"]
    return client.bytes_per_ps()


def _time_op(task: Task, durations: Durations, op: str) -> Timing:
    client: PsClient = task.state["client"]
    client.push()  # or a pull that moved nothing would leave the right value from before
    timing = measure(task, getattr(client, op), durations)
    task.state["pushes"] += task.world_size
    if op != "pull":
        task.state["pushes"] += sum(timing.steps) + 1
        if not task.is_chief:  # a copy for each would take memory that pushing alone does not
            return timing
        client.both()  # once more, alone, so that the value it pulls is known
    timing.mismatch = mismatch_in(client.pulled(), client.length, task.state["pushes"])
    return timing
