"""Small items through a queue, beside a bare remote FIFOQueue.

Both have the same ps, producers, consumers and capacity, and move one item a step. The bare one
takes bytes as they are, and has none of the guarantees under faults.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial

import tfcluster
from benchmarks.figure import Figure, interleaved, ratio
from benchmarks.peer import Peers

ITEM = bytes(range(64))
CAPACITY = 1000
ITEMS = 600
ROUNDS = 5

Ends = tuple[Callable[[], object], Callable[[], object]]
"""What puts an item, and what gets one."""


def queues(peers: Peers) -> Iterator[Figure]:
    with tfcluster.launch(ps=1, worker=6) as cluster:
        cluster.run(_open)
        for producers, consumers in [(1, 1), (3, 1), (1, 3), (3, 3)]:
            rate = partial(_rate, cluster, producers, consumers)
            rate("ours", 150), rate("bare", 150)  # which prepares the steps
            found = interleaved(ROUNDS, partial(rate, "ours", ITEMS), partial(rate, "bare", ITEMS))
            title = f"queue, {producers} putting and {consumers} getting / bare FIFOQueue"
            yield ratio(title, found["ours"], found["bare"], "items/s", at_least=0.7)


def _rate(
    cluster: tfcluster.Cluster, producers: int, consumers: int, contender: str, items: int
) -> dict[str, float]:
    tasks = [f"worker:{index}" for index in range(producers + consumers)]

    def move(task: tfcluster.Task) -> tuple[float, float]:
        put, get = task.state[contender]
        action, count = (put, producers) if task.index < producers else (get, consumers)
        task.barrier("start", tasks).wait()
        start = time.monotonic()
        for _ in range(items // count):
            action()
        return start, time.monotonic()

    starts, ends = zip(*cluster.run(move, on=tasks, timeout=120), strict=True)
    return {contender: items / (max(ends) - min(starts))}


def _open(task: tfcluster.Task) -> None:
    queue = task.queue("items", CAPACITY)
    task.state.update(ours=(partial(queue.put, ITEM), queue.get), bare=_open_bare(task))


def _open_bare(task: tfcluster.Task) -> Ends:
    import tensorflow as tf

    config = tf.compat.v1.ConfigProto(device_filters=["/job:ps"])
    with tf.Graph().as_default(), tf.device("/job:ps/task:0"):
        queue = tf.queue.FIFOQueue(CAPACITY, [tf.string], shared_name="bare")
        item = tf.compat.v1.placeholder(tf.string, [])
        enqueue, dequeue = queue.enqueue(item), queue.dequeue()
        session = tf.compat.v1.Session(f"grpc://{task.cluster_spec['ps'][0]}", config=config)

    def run(*arguments: object) -> object:
        while True:
            with contextlib.suppress(tf.errors.AbortedError):  # "received twice", and not applied
                return session.run(*arguments)

    return partial(run, enqueue, {item: ITEM}), partial(run, dequeue)
