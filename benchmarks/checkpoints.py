"""Saving and restoring many small variables, beside tf.train.Checkpoint in one process."""

import tempfile
from collections.abc import Iterator
from functools import partial

import tfcluster
from benchmarks.figure import Figure, interleaved, ratio, seconds
from benchmarks.peer import Peers

COUNT = 10_000


def many_scalars(peers: Peers) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder, tfcluster.launch(ps=1, worker=1) as cluster:
        cluster.run(_prepare, folder)
        found = interleaved(
            3, partial(_ours, f"{folder}/ours"), lambda: cluster.run(_stock, f"{folder}/stock")[0]
        )
    for ours, stock in [
        ("save", "stock save"),
        ("restore into a new cluster", "stock restore"),
        ("restore over the variables", "stock restore"),
    ]:
        title = f"{ours}, {COUNT:,} scalars / stock"
        yield ratio(title, found[ours], found[stock], "s", at_most=10)


def _prepare(task: tfcluster.Task, folder: str) -> None:
    import tensorflow as tf

    for index in range(COUNT):
        task.variable(f"loss/{index}", float(index))
    task.save(f"{folder}/ours")
    variables = [tf.Variable(float(index), dtype=tf.float64) for index in range(COUNT)]
    task.state["stock"] = tf.train.Checkpoint(variables=variables)


def _ours(folder: str) -> dict[str, float]:
    """Each round has a new cluster, so its times include connecting and preparing the steps."""

    def measure(task: tfcluster.Task) -> dict[str, float]:
        times = {
            "restore into a new cluster": seconds(partial(task.restore, folder)),
            "save": seconds(partial(task.save, folder, 1)),
            "restore over the variables": seconds(partial(task.restore, folder)),
        }
        assert len(task.variables()) == COUNT
        assert task.variable(f"loss/{COUNT - 1}").read() == COUNT - 1
        return times

    with tfcluster.launch(ps=1, worker=1) as cluster:
        return cluster.run(measure)[0]


def _stock(task: tfcluster.Task, prefix: str) -> dict[str, float]:
    checkpoint = task.state["stock"]
    return {
        "stock save": seconds(partial(checkpoint.write, prefix)),
        "stock restore": seconds(lambda: checkpoint.read(prefix).assert_consumed()),
    }
