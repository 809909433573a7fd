"""A user's script, which is only type-checked. It names every class that a user is handed."""

from concurrent.futures import Future
from pathlib import Path

import numpy as np
from typing_extensions import assert_type

import tfcluster
from tfcluster import Barrier, Cluster, Connection, Lock, Replica, Spec, Task, TaskHandle, Variable


def step(task: Task, size: int) -> float:
    weights = assert_type(task.variable("weights", np.zeros(size)), Variable)
    with assert_type(task.lock("weights"), Lock):
        weights.assign(weights.read() + 1)
    assert_type(task.barrier("done"), Barrier).wait()
    assert_type(assert_type(task.group(), tfcluster.Group).rank, int)
    assert_type(task.share([]), Replica).sync()
    assert_type(task.save(Path("checkpoints"), keep=1), str)
    return float(weights.read().sum())


def callback() -> tfcluster.keras.Sync:
    return tfcluster.keras.Sync(mode="async", staleness=2)


def train(model: object) -> None:
    tfcluster.keras.fit(model, np.ones([4, 1]), epochs=2, compression="bfloat16")
    tfcluster.keras.load_weights(model, Path("checkpoints"))


def test_with_a_factory(tf_cluster_factory: tfcluster.ClusterFactory) -> None:
    assert_type(tf_cluster_factory(worker=1), Cluster)


def main() -> None:
    try:
        with tfcluster.launch(ps=1, worker=2) as cluster:
            assert_type(cluster.spec, Spec)
            assert_type(cluster["ps:0"], TaskHandle)
            assert_type(cluster.run(step, 3), list[float])
            assert_type(cluster.submit(step, 3), list[Future[float]])
            with tfcluster.connect(cluster.name) as connection:
                assert_type(connection, Connection)
                assert_type(connection.variable("weights"), Variable)
    except tfcluster.BarrierBroken as error:
        assert_type(error.missing, list[str])
    except tfcluster.OutOfMemory:
        assert_type(tfcluster.bench.load("result.json"), tfcluster.bench.Result)

    # Mistakes are found too: under --strict, an ignore that is not needed is an error.
    tfcluster.keras.Sync(mode="both")  # type: ignore[arg-type]
    tfcluster.current_task().variable("weights").reed()  # type: ignore[attr-defined]
    tfcluster.lunch()  # type: ignore[attr-defined]
