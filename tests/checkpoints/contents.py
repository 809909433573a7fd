"""Values of every kind to save, and two helpers of the tests of checkpoints."""

import numpy as np

VALUES = {
    "step": np.int64(7),
    "flags/a b:0": np.array([True, False]),
    "empty": np.zeros((0, 3), np.float16),
    "table": np.arange(600_000, dtype=np.float32).reshape(1000, 600),
    "é": np.array([1 + 2j]),
}


def load(task, folder):
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(folder))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def one(cluster, function, *args):
    return cluster.run(function, *args, on="worker:0", timeout=120)[0]
