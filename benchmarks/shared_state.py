"""Barriers and small variables."""

import contextlib
from collections.abc import Iterator
from functools import partial

import tfcluster
from benchmarks.figure import Figure, interleaved, ratio, seconds
from benchmarks.peer import Peers
from tfcluster import bench


def barriers(peers: Peers) -> Iterator[Figure]:
    def ours(count: int) -> dict[str, float]:
        rows = bench.barrier(workers=[count], contenders=["agent", "server"]).rows
        return {row.contender: row.median for row in rows}

    for count in (4, 16):
        found = interleaved(3, partial(ours, count), partial(peers.run, "torch_barrier.py", count))
        us = {name: value * 1e6 for name, value in found.items()}
        yield ratio(f"barrier of {count} / TCPStore", us["agent"], us["TCPStore"], "us", at_most=1)
        yield ratio(
            f"server barrier of {count} / gloo", us["server"], us["gloo"], "us", at_most=1.5
        )


def scalars(peers: Peers) -> Iterator[Figure]:
    with tfcluster.launch(ps=1, worker=1) as cluster:
        (found,) = cluster.run(_add_beside_bare_op)
        ours, bare = found["ours"] * 1e6, found["bare"] * 1e6
        yield ratio("scalar assign_add / bare remote op", ours, bare, "us", at_most=1.5)


def _add_beside_bare_op(task: tfcluster.Task) -> dict[str, float]:
    import tensorflow as tf

    counter = task.variable("counter", 0)
    config = tf.compat.v1.ConfigProto(device_filters=["/job:ps"])
    with tf.Graph().as_default(), tf.device("/job:ps/task:0"):
        variable = tf.Variable(0)
        add = variable.assign_add(1, read_value=False)
        session = tf.compat.v1.Session(f"grpc://{task.cluster_spec['ps'][0]}", config=config)
    session.run(variable.initializer)

    def bare() -> None:
        with contextlib.suppress(tf.errors.AbortedError):  # "received twice"
            session.run(add)

    found = interleaved(
        15,
        lambda: {"ours": seconds(lambda: counter.assign_add(1), 300)},
        lambda: {"bare": seconds(bare, 300)},
    )
    assert counter.read() == 15 * 300
    return found
