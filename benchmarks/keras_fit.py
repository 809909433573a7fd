"""Steps of Keras's `fit`, beside one worker, and beside tf-keras under a strategy."""

import os
import statistics
import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import tfcluster
from benchmarks.figure import Figure, interleaved, ratio
from benchmarks.peer import Peers
from tfcluster.testing.factory import ClusterFactory

_WORKERS = 2
_EPOCHS = 6  # of which the first traces, and is not timed


class Case(NamedTuple):
    width: int
    """Of four dense layers."""
    rows: int
    """Of each worker's batch."""
    steps: int
    has_one_core: bool = False


_SMALL, _LARGE, _HEAVY = Case(80, 32, 100), Case(2500, 32, 2), Case(512, 2048, 2, True)


def fit(peers: Peers) -> Iterator[Figure]:
    launch = ClusterFactory(echo=False)

    def time_step(way: str, case: Case, workers: int = _WORKERS) -> dict[str, float]:
        worker = {"replicas": workers, "server": False, "threads": 1}
        legacy = {"TF_USE_LEGACY_KERAS": "1"} if way == "mirrored" else {}
        with launch(worker=worker, env=legacy) as cluster:
            return {way: 1e3 * max(cluster.run(_step, way, case, str(peers.tf_keras)))}

    def compare(case: Case, *others: str) -> dict[str, float]:
        turns = [partial(time_step, way, case, 1 if way == "lone" else _WORKERS) for way in others]
        return interleaved(3, partial(time_step, "ours", case), *turns)

    ms = compare(_SMALL, "lone", "mirrored")
    yield ratio("0.1 MB step / a lone worker's", ms["ours"], ms["lone"], "ms", at_most=1.5)
    yield ratio("0.1 MB step / MultiWorkerMirrored", ms["ours"], ms["mirrored"], "ms", at_most=1)
    ms = compare(_LARGE, "mirrored")
    yield ratio("100 MB step / MultiWorkerMirrored", ms["ours"], ms["mirrored"], "ms", at_most=0.35)
    ms = compare(_HEAVY, "lone", "apart")
    rate = {
        way: _HEAVY.rows / each * (1 if way == "lone" else _WORKERS) for way, each in ms.items()
    }
    yield ratio(
        "compute-bound rows / one worker's", rate["ours"], rate["lone"], "/ms", at_least=1.8
    )
    yield ratio("the same for workers that never meet", rate["apart"], rate["lone"], "/ms")
    launch.close()


def _step(task: tfcluster.Task, way: str, case: Case, tf_keras: str) -> float:
    """The median of the epochs. They share one iterator, since ending one can take a second."""
    import contextlib
    import sys

    import numpy as np
    import tensorflow as tf

    cores = sorted(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task") if case.has_one_core else ():
        os.sched_setaffinity(int(thread), [cores[task.index % len(cores)]])
    scope: Any = contextlib.nullcontext()
    if way == "mirrored":
        sys.path.append(tf_keras)
        import tf_keras as keras

        scope = tf.distribute.MultiWorkerMirroredStrategy().scope()
    else:
        import keras
    with scope:
        layers = [keras.layers.Dense(case.width, "tanh") for _ in range(4)]
        model = keras.Sequential([keras.Input([case.width]), *layers])
        model.compile(keras.optimizers.SGD(0.01), "mse")
    rows = case.rows * (_WORKERS if way in ("ours", "mirrored") else 1)
    x = np.random.default_rng(0).normal(size=[rows, case.width]).astype("float32")
    data, ends = tf.data.Dataset.from_tensors((x, x)).repeat(), []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    task.barrier("built").wait()
    run = partial(tfcluster.keras.fit, model) if way == "ours" else model.fit
    run(
        data,
        epochs=_EPOCHS,
        steps_per_epoch=case.steps,
        verbose=0,
        callbacks=[clock],
        shuffle=False,
    )
    return statistics.median(after - before for before, after in pairwise(ends)) / case.steps
