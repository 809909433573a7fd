"""What a variable needs from the place that keeps it. Values are matrices of the right dtype."""

from typing import Protocol

import tensorflow as tf

from tfcluster.sync.layout import Layout
from tfcluster.sync.link import Array

ASSIGN_COPY = "assign_copy"
"""For a value in borrowed memory, which a plain assignment would make the variable's own."""

DENSE_UPDATES = {
    ASSIGN_COPY: lambda resource, value: tf.raw_ops.AssignVariableOp(
        resource=resource, value=tf.raw_ops.DeepCopy(x=value)
    ),
    "assign": tf.raw_ops.AssignVariableOp,
    "assign_add": tf.raw_ops.AssignAddVariableOp,
    "assign_sub": tf.raw_ops.AssignSubVariableOp,
}
ROW_UPDATES = {
    "scatter_add": tf.raw_ops.ResourceScatterAdd,
    "scatter_update": tf.raw_ops.ResourceScatterUpdate,
}


class Store(Protocol):
    """Each update is applied once and as a whole."""

    layout: Layout

    def read(self, consistent: bool) -> Array: ...

    def gather(self, rows: Array, consistent: bool) -> Array: ...

    def update(self, kind: str, value: Array, donated: bool = False) -> None:
        """`kind` is one of DENSE_UPDATES. A `donated` value is never touched again."""

    def update_rows(self, kind: str, rows: Array, values: Array) -> None:
        """`kind` is one of ROW_UPDATES."""
