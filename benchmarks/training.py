"""Training steps on 2 workers and 1 ps, beside TensorFlow's strategies. The same model for all."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import tfcluster
from benchmarks.figure import Figure, interleaved, ratio, seconds
from benchmarks.peer import Peers
from tfcluster.agent.environment.malloc import RECEIVING_THREADS
from tfcluster.testing.factory import ClusterFactory

_WORKERS = 2
_BATCH = 32
_MODELS = {"100 MB": (2500, 6), "0.1 MB": (80, 100)}  # the width of 4 layers, and the steps timed


def training(peers: Peers) -> Iterator[Figure]:
    launch = ClusterFactory(echo=False)
    for label, (width, steps) in _MODELS.items():
        found = interleaved(3, partial(_time_contenders, launch, width, steps))
        large = label == "100 MB"
        for ours in ("mean", "sync"):
            name, ms = f"{label} step with {ours}() / MultiWorkerMirrored", found[ours] * 1e3
            yield ratio(name, ms, found["mirrored"] * 1e3, "ms", **{"at_most": 1} if large else {})
        rates = _WORKERS / found["async"], 1 / found["scheduled"]
        name = f"{label} async steps / ParameterServerStrategy"
        yield ratio(name, *rates, "a second", at_least=2 if large else 1.2)
        untuned = _WORKERS / found["async"], 1 / found["untuned"]
        yield ratio(f"{label} async steps / the same with malloc: system", *untuned, "a second")
    launch.close()


def _time_contenders(launch: ClusterFactory, width: int, steps: int) -> dict[str, float]:
    """The strategies get the same allocator as tfcluster does."""
    found = {}
    with launch(ps=1, worker=_WORKERS) as cluster:
        for way in ("mean", "sync", "async"):
            found[way] = max(cluster.run(_ours, way, width, steps))
    with launch(worker={"replicas": _WORKERS, "server": False}) as cluster:
        found["mirrored"] = max(cluster.run(_mirrored, width, steps))

    as_stock = {RECEIVING_THREADS: str(len(os.sched_getaffinity(0)))}
    with launch(chief=1, ps=1, worker=_WORKERS, env=as_stock) as cluster:
        (found["scheduled"],) = cluster.run(_scheduled, width, steps, on="chief")
    with launch(chief=1, ps=1, worker=_WORKERS, malloc="system") as cluster:
        (found["untuned"],) = cluster.run(_scheduled, width, steps, on="chief")
    return found


def _model(width: int) -> tuple[Any, Any, Callable[[], Any]]:
    import keras
    import tensorflow as tf

    layers = [keras.layers.Dense(width, "tanh") for _ in range(4)]
    model, optimizer = keras.Sequential([keras.Input([width]), *layers]), keras.optimizers.SGD(0.01)
    optimizer.build(model.trainable_variables)

    def gradients() -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(tf.random.normal([_BATCH, width]))))
        return tape.gradient(loss, model.trainable_variables)

    return model, optimizer, gradients


def _timed(task: tfcluster.Task, step: Callable[[], object], steps: int) -> float:
    seconds(step, steps)
    task.barrier("warm").wait()
    return seconds(step, steps)


def _ours(task: tfcluster.Task, way: str, width: int, steps: int) -> float:
    import tensorflow as tf

    model, optimizer, gradients = _model(width)
    shared = task.share(model.variables, way, "async" if way == "async" else "sync")
    if way == "mean":
        return _timed(task, tf.function(lambda: optimizer.apply(shared.mean(gradients()))), steps)
    local = tf.function(lambda: optimizer.apply(gradients()))
    return _timed(task, lambda: (local(), shared.sync()), steps)


def _mirrored(task: tfcluster.Task, width: int, steps: int) -> float:
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        _, optimizer, gradients = _model(width)
    return _timed(
        task, tf.function(lambda: strategy.run(lambda: optimizer.apply(gradients()))), steps
    )


def _scheduled(task: tfcluster.Task, width: int, steps: int) -> float:
    import tensorflow as tf

    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        _, optimizer, gradients = _model(width)
    step = tf.function(lambda: strategy.run(lambda: optimizer.apply(gradients())))
    for _ in range(2):  # the first is the warm-up
        start = time.perf_counter()
        for _ in range(_WORKERS * steps):
            coordinator.schedule(step)
        coordinator.join()
    return (time.perf_counter() - start) / (_WORKERS * steps)
