"""Real data, and a model for it. Tasks import this."""

import functools
import importlib.util
from pathlib import Path

import numpy as np


@functools.cache
def _table():
    """scikit-learn's 8x8 handwritten digits, without the second that importing it takes."""
    package = Path(importlib.util.find_spec("sklearn").origin).parent
    return np.loadtxt(package / "datasets/data/digits.csv.gz", delimiter=",")


def load(rows=130, start=0):
    """In batches of 32, the last has 2 rows, so that some workers get none."""
    table = _table()[start : start + rows]
    return (table[:, :-1] / 16).astype("float32"), table[:, -1].astype("int32")


def classifier(*middle, optimizer="adam", **options):
    import keras

    layers = [keras.layers.Dense(16, "tanh"), *middle, keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input([64]), *layers])
    model.compile(optimizer, options.pop("loss", "sparse_categorical_crossentropy"), **options)
    return model
