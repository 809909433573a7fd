"""The cost of one call that does next to nothing: it adds one to a counter and returns that."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tfcluster.bench import stock
from tfcluster.bench.payload import difference
from tfcluster.bench.result import Case, Metric, Result
from tfcluster.bench.testbed import Options, Testbed
from tfcluster.bench.timing import Durations, Timing, measure

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tfcluster.task.handle import Task

LATENCY = Metric("latency", "s", "lower")

_IN_SESSION = ("feed_dict", "variable", "callable")
_EAGER = ("eager", "tf.function")


def latency(**options: Unpack[Options]) -> Result:
    """Seconds per `session.run`, local and remote, beside eager code and `tf.function`."""
    bed = Testbed("latency", **options)
    ways = [("local", name, _eagerly) for name in _EAGER] + [
        (where, name, partial(_in_session, remote=where == "remote"))
        for where in ("local", "remote")
        for name in _IN_SESSION
    ]
    bed.expect(len(ways))
    with bed, bed.launch({"ps": 1, "worker": 1}, malloc="system") as cluster:
        for where, name, function in ways:
            case: Case = {"where": where}
            bed.add(case, name, LATENCY, bed.time(cluster, case, name, function, name).latencies())
    return bed.result()


def _in_session(task: Task, durations: Durations, name: str, remote: bool) -> Timing:
    import tensorflow as tf

    with stock.session_on(task, remote) as session:
        counter, one = stock.zeros("counter", (), "int64"), tf.Variable(np.int64(1), name="one")
        session.run([counter.initializer, one.initializer])
        fed = tf.compat.v1.placeholder(tf.int64, ())
        total = tf.convert_to_tensor(counter.assign_add(fed if name == "feed_dict" else one))
        steps = {
            "feed_dict": partial(session.run, total, {fed: np.array(1, np.int64)}),
            "variable": partial(session.run, total),
            "callable": session.make_callable(total),
        }
        timing = measure(task, steps[name], durations)
        timing.mismatch = difference(session.run(counter), sum(timing.steps))
    return timing


def _eagerly(task: Task, durations: Durations, name: str) -> Timing:
    import tensorflow as tf

    with tf.device("/device:CPU:0"):
        counter, one = stock.zeros("counter", (), "int64"), tf.Variable(np.int64(1))
        add = partial(counter.assign_add, one)
        call = tf.function(lambda: add(), autograph=False) if name == "tf.function" else add
        timing = measure(task, lambda: call().numpy(), durations)
    timing.mismatch = difference(counter.numpy(), sum(timing.steps))
    return timing
