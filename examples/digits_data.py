"""scikit-learn's 8x8 handwritten digits, split the same way in every process."""

import numpy as np
from sklearn.datasets import load_digits

HELD_OUT = 360


def load():
    """Returns (train_x, train_y), (held_out_x, held_out_y). Each x has 64 pixels from 0 to 1."""
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x, y = (x[order] / 16).astype("float32"), y[order].astype("int32")
    return (x[HELD_OUT:], y[HELD_OUT:]), (x[:HELD_OUT], y[:HELD_OUT])


def report(logits, labels):
    print(f"held-out accuracy: {np.mean(np.argmax(logits, axis=1) == labels):.3f}", flush=True)
