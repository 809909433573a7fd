"""What tracing costs when it is off, and when it is on.

Two timings of one operation differ by more than 1% from noise alone. So the cost when off is the
number of hooks that an operation passes, times what one hook takes in a loop of its own.
"""

import tempfile
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import numpy as np

import tfcluster
from benchmarks.figure import Figure, interleaved, ratio, seconds
from benchmarks.peer import Peers
from tfcluster.tracing import spans

_CALLS = 200
_HOOKS = {
    "span": "with spans.span('kind', 'name', 'detail'): pass",
    "record": "spans.record('kind', 'name', 0)",
    "test": "if spans.listeners: pass",
}


def tracing(peers: Peers) -> Iterator[Figure]:
    with (
        tempfile.TemporaryDirectory() as folder,
        tfcluster.launch(ps=1, worker=1, echo=False) as cluster,
    ):
        (found,) = cluster.run(_measure, f"{folder}/trace.json")
    for name, us in found.items():
        detail = f"{us['hooks']:.2f} of {us['off']:.0f} us"
        yield Figure(f"tracing off: {name}", 100 * us["hooks"] / us["off"], "%", detail, at_most=1)
    for name, us in found.items():
        yield ratio(f"in task.trace / outside: {name}", us["on"], us["off"], "us")


def _measure(task: tfcluster.Task, path: str) -> dict[str, dict[str, float]]:
    hook_seconds = {
        hook: min(timeit.repeat(code, number=100_000, globals={"spans": spans})) / 100_000
        for hook, code in _HOOKS.items()
    }

    def off(operation: Callable[[], object]) -> dict[str, float]:
        return {"off": seconds(operation, _CALLS)}

    def on(operation: Callable[[], object]) -> dict[str, float]:
        with task.trace(path):
            return {"on": seconds(operation, _CALLS)}

    found = {}
    for name, operation in _operations(task).items():
        operation()
        times = interleaved(3, partial(off, operation), partial(on, operation))
        times["hooks"] = sum(
            hook_seconds[hook] * count for hook, count in _count_hooks(operation).items()
        )
        found[name] = {key: value * 1e6 for key, value in times.items()}
    return found


def _operations(task: tfcluster.Task) -> dict[str, Callable[[], object]]:
    """The shortest of each kind, since a hook takes the same time in all."""
    import tensorflow as tf

    scalar, vector = task.variable("scalar", 0), task.variable("vector", np.zeros(1 << 17))
    with tf.Graph().as_default() as graph:
        nothing = tf.no_op()

    def lock() -> None:
        with task.lock("lock"):
            pass

    return {
        "barrier": task.barrier("agent").wait,
        "server barrier": task.barrier("server", via="server").wait,
        "lock": lock,
        "scalar push": partial(scalar.assign_add, 1),
        "pull of 1 MB": vector.read,
        "empty step of task.session": partial(task.session(graph).run, nothing),
    }


def _count_hooks(operation: Callable[[], object]) -> dict[str, int]:
    """How often it passes each hook. The test within a `span` or `record` is counted twice."""
    no_listeners = mock.MagicMock()
    no_listeners.__bool__.return_value = False
    with (
        mock.patch.object(spans, "listeners", no_listeners),
        mock.patch.object(spans, "span", wraps=spans.span) as span,
        mock.patch.object(spans, "record", wraps=spans.record) as record,
    ):
        operation()
    assert no_listeners.__bool__.called, "the operation reports to no trace"
    return {
        "span": span.call_count,
        "record": record.call_count,
        "test": no_listeners.__bool__.call_count,
    }
