"""A collective inside a `tf.function`, as one op that calls back into Python at each run."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfcluster.collectives.values.reduction import result_dtype


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def add_op(collective: Callable[[Any], Any], value: Any, op: str = "", copies: int = 0) -> Any:
    """`op` is an all-reduce's, and `copies` the number of members in an all-gather."""
    leaves = tf.nest.flatten(value)
    tensors = [tf.convert_to_tensor(leaf) for leaf in leaves if leaf is not None]

    def packed(items: Any) -> Any:
        rest = iter(items)
        return tf.nest.pack_sequence_as(
            value, [leaf if leaf is None else next(rest) for leaf in leaves]
        )

    def run(*arrays: Any) -> list[Any]:
        return [leaf for leaf in tf.nest.flatten(collective(packed(arrays))) if leaf is not None]

    dtypes = [result_dtype(op, np.dtype(tensor.dtype.as_numpy_dtype)) for tensor in tensors]
    shapes = [tensor.shape for tensor in tensors]
    if copies:
        shapes = [tf.TensorShape([None, *shape[1:]]) if shape.rank else shape for shape in shapes]
    # It is stateful, so a function runs its collectives in the order in which they were written.
    outputs = tf.numpy_function(run, tensors, [*map(tf.as_dtype, dtypes)] * (copies or 1))
    outputs = tf.nest.flatten(outputs) if tensors else []
    for output, shape in zip(outputs, shapes * (copies or 1), strict=True):
        output.set_shape(shape)
    if not copies:
        return packed(outputs)
    return [packed(outputs[rank * len(tensors) :]) for rank in range(copies)]
