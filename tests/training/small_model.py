"""A model of three variables, which each task keeps between the functions that it is sent."""


def share(task, **options):
    """A weight, a statistic and a counter, each starting at this worker's index."""
    import tensorflow as tf

    task.weight = tf.Variable([float(task.index)] * 3, name="weight")
    task.statistic = tf.Variable(float(task.index), trainable=False)
    task.counter = tf.Variable(task.index)
    task.shared = task.share([task.weight, task.statistic, task.counter], **options)


def share_in_order(cluster, **options):
    """worker:0 goes first, so its values become the shared ones."""
    for task in ("worker:0", "worker:1"):
        cluster.run(share, on=task, **options)


def values(task):
    return float(task.weight[0]), float(task.statistic), int(task.counter)


def change_and_sync(task):
    task.weight.assign_add([2.0 * (task.index + 1)] * 3)
    task.statistic.assign_add(2.0 * (task.index + 1))
    task.shared.sync()


def train_large_variables(task, sizes, **options):
    """Returns the final values. It fails if a tensor from an earlier round has changed since."""
    import numpy as np
    import tensorflow as tf

    model = [tf.Variable(tf.zeros([size])) for size in sizes]
    shared, earlier = task.share(model, **options), []
    for _ in range(4):
        for variable in model:
            variable.assign_add(tf.ones_like(variable))
        shared.sync()
        earlier += [(tensor, float(tensor[0])) for tensor in map(tf.convert_to_tensor, model)]
    shared.leave(wait=True)
    assert all((tensor.numpy() == value).all() for tensor, value in earlier)
    return np.unique(np.concatenate(model)).tolist()
