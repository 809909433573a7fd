"""Brings a cluster up, calls functions on it, and ends it: python examples/launch_cluster.py"""

import tfcluster


def square(task, numbers):
    import tensorflow as tf

    return tf.square(numbers[task.rank :: task.world_size])


with tfcluster.launch(ps=1, worker=2) as cluster:
    print("addresses:", cluster.cluster_spec)
    print("squares:", cluster.run(square, [1, 2, 3, 4]))

    # A restarted task is back on its address, in a new process.
    cluster["worker:1"].restart()
    print("attempts:", cluster.run(lambda task: task.attempt))
