"""Two matrix products at a time: on one device, on two CPU devices, and in two tasks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tfcluster.bench import arguments, defaults, stock
from tfcluster.bench.arguments import Values
from tfcluster.bench.payload import EXACT_COUNT, difference
from tfcluster.bench.result import Metric, Result
from tfcluster.bench.testbed import Options, Testbed, sweep
from tfcluster.bench.timing import Durations, Timing, measure

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tfcluster.task.handle import Task

RATE = Metric("rate", "FLOP/s", "higher")

_DEVICES = {
    "one-device": ["/device:CPU:0", "/device:CPU:0"],
    "two-devices": ["/device:CPU:0", "/device:CPU:1"],
    "two-tasks": ["/job:worker/task:0/device:CPU:0", "/job:worker/task:1/device:CPU:0"],
}
_MATRICES = 14  # two operands, a product and a sum on each device, and those of the check


def compute(*, side: Values = defaults.COMPUTE_SIDES, **options: Unpack[Options]) -> Result:
    """Floating-point operations per second for square float32 matrices, with XLA off and on."""
    bed = Testbed("compute", **options)
    sides = arguments.counts("side", side)
    bed.require_memory(f"A side of {sides[-1]:,}", _MATRICES * 4 * sides[-1] ** 2, tasks=2)
    stock.check_tensor(4 * sides[-1] ** 2, "Choose a smaller side.")
    cases = list(sweep(side=sides, xla=["off", "on"]))
    bed.expect(len(cases) * len(_DEVICES))
    with bed:
        for name in _DEVICES:
            # A host's cores are divided among its tasks, so every contender has all of them.
            jobs = {"worker": 2 if name == "two-tasks" else 1}
            with bed.launch(jobs, malloc="system") as cluster:
                for case in cases:
                    args = name, case["side"], case["xla"] == "on"
                    timing = bed.time(cluster, case, name, _multiply, *args, on="worker:0")
                    bed.add(case, name, RATE, timing.rates(2 * 2 * case["side"] ** 3))
    return bed.result(side=sides)


def _multiply(task: Task, durations: Durations, name: str, side: int, xla: bool) -> Timing:
    import tensorflow as tf

    # A permutation takes as long as any other matrix, and makes the product known exactly.
    random = np.random.default_rng(0)
    left, order = random.integers(1, 3, (side, side)).astype(np.float32), random.permutation(side)
    right = np.eye(side, dtype=np.float32)[:, order]
    with tf.Graph().as_default(), _session(task, name) as session:
        product = tf.function(tf.matmul, autograph=False, jit_compile=True) if xla else tf.matmul
        totals, additions = [], []
        for device in _DEVICES[name]:
            with tf.device(device):
                a, b = (stock.holding(session, f"operand{side}", each) for each in (left, right))
                total = stock.zeros(f"total{side}", (side, side))
                session.run(total.initializer)
                totals.append(total)
                additions.append(stock.add(total, product(a.read_value(), b.read_value())))
        with tf.device(_DEVICES[name][0]):
            step = session.make_callable(tf.group(additions))
        timing = measure(task, step, durations, among=task.name)
        expected = left[:, order] * min(sum(timing.steps), EXACT_COUNT)
        for total in totals:
            timing.mismatch = timing.mismatch or difference(session.run(total), expected)
    return timing


def _session(task: Task, name: str) -> Any:
    import tensorflow as tf

    config = stock.config()
    if name == "two-tasks":
        config.device_filters.append("/job:worker")
        return task.session(config=config)
    config.device_count["CPU"] = len(set(_DEVICES[name]))
    return tf.compat.v1.Session(config=config)
