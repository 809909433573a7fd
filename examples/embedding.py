"""Trains a table that no worker ever holds whole: tfcluster run configs/embedding.yaml

Each pair of neighbouring pixels, with their shades, has a row. A digit's logits are the sum of its
rows, and a step moves only the rows of its batch.
"""

import digits_data
import numpy as np

import tfcluster

SHADES = 3
STEPS = 150
BATCH = 32
PAIRS = [(a, b) for a in range(64) for b in range(a) if abs(a % 8 - b % 8) + a // 8 - b // 8 <= 2]


def rows_of(images):
    shades, (first, second) = (images * (SHADES - 0.01)).astype(int), np.transpose(PAIRS)
    return (np.arange(len(PAIRS)) * SHADES + shades[:, first]) * SHADES + shades[:, second]


def logits_of(rows):
    distinct, places = np.unique(rows, return_inverse=True)
    return table.gather(distinct)[places.reshape(rows.shape)].sum(axis=1)


task = tfcluster.current_task()
(train_x, train_y), (held_out_x, held_out_y) = digits_data.load()
table = task.variable("table", shape=(len(PAIRS) * SHADES**2, 10), dtype="float64")  # on the ps

for batch in np.random.default_rng(task.rank).integers(len(train_x), size=(STEPS, BATCH)):
    rows = rows_of(train_x[batch])
    odds = np.exp(logits_of(rows))
    error = odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[train_y[batch]]
    table.scatter_add(rows.ravel(), np.repeat(-0.005 * error, len(PAIRS), axis=0))

task.barrier("trained").wait()
if task.is_chief:
    logits = [logits_of(rows_of(images)) for images in np.array_split(held_out_x, 12)]
    digits_data.report(np.concatenate(logits), held_out_y)
