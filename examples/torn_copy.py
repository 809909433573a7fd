"""Copies a parameter that spans two ps while others add to it: python examples/torn_copy.py

Every add raises all the elements by one, so a whole copy has only one value in it.
"""

import numpy as np
import tensorflow as tf

import tfcluster

SIZE = 4_000_000
COPIES = 100


def on_plain_tensorflow(task):
    with tf.Graph().as_default():
        halves = []
        for ps in range(2):
            with tf.device(f"/job:ps/task:{ps}"):
                halves.append(tf.Variable(tf.zeros(SIZE // 2), name=f"half{ps}"))
        add = [half.assign_add(tf.ones(SIZE // 2), read_value=False) for half in halves]
        copy = tf.concat(halves, 0)
        with task.session() as session:
            if task.is_chief:
                session.run([half.initializer for half in halves])
            return count_torn(task, lambda: session.run(add), lambda: session.run(copy))


def on_tfcluster(task):
    parameter = task.variable("parameter", shape=SIZE, dtype="float32")
    ones = np.ones(SIZE, np.float32)
    return count_torn(task, lambda: parameter.assign_add(ones), parameter.read)


def count_torn(task, add, read):
    """The chief copies, and the other workers add for as long as it does."""
    copying = task.variable("copying", True)
    if task.is_chief:
        copying.assign(True)
    task.barrier("start").wait()
    if not task.is_chief:
        while copying.read():
            add()
        return 0
    torn = sum(np.ptp(read()) > 0 for _ in range(COPIES))
    copying.assign(False)
    return torn


with tfcluster.launch(ps=2, worker=3) as cluster:
    for label, function in [("plain TensorFlow", on_plain_tensorflow), ("tfcluster", on_tfcluster)]:
        print(f"{label}: {sum(cluster.run(function))} of {COPIES} copies were torn")
