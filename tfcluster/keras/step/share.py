"""One worker's rows of a batch, and the values of the whole batch as functions of them.

The step minimizes the sum of every worker's loss times its `weight`. The gradients here are those
for which that sum comes out as one process's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfcluster.keras import internals
from tfcluster.keras.step.exchange import Exchange
from tfcluster.training.data_parallel import Place


class Share:
    offset: Any
    rows: Any
    is_loss_weighted = False
    """Whether the loss was multiplied by `weight` before the backward pass, and not after it."""

    def __init__(self, exchange: Exchange, place: Place, is_own_batch: bool) -> None:
        self.exchange, self.total, self.is_own_batch = exchange, place.total, is_own_batch
        self.weight = tf.cast(place.rows / place.total, tf.float64)
        # A worker without rows computes on the first, since many ops refuse to take none.
        if isinstance(place.rows, int):
            self.offset, self.rows = (place.offset, place.rows) if place.rows else (0, 1)
        else:
            self.offset, self.rows = place.offset * tf.sign(place.rows), tf.maximum(place.rows, 1)

    def weighted(self, value: Any) -> Any:
        return value * tf.cast(self.weight, value.dtype)

    def unweighted(self, value: Any) -> Any:
        return tf.math.divide_no_nan(value, tf.cast(self.weight, value.dtype))

    def mean(self, tensors: Sequence[Any]) -> list[Any]:
        """Over the workers, each of which counts by its rows."""

        def average(values: Sequence[Any]) -> list[Any]:
            wide = [self.weighted(tf.cast(value, tf.float64)) for value in values]
            pairs = zip(self.exchange.sum(wide), values, strict=True)
            return [tf.cast(total, value.dtype) for total, value in pairs]

        def backward(*upstream: Any) -> list[Any]:
            if self.is_loss_weighted:
                return list(map(self.weighted, self.exchange.sum(upstream)))
            return average(upstream)

        return _differentiable(lambda *values: (average(values), backward), tensors)

    def whole(self, value: Any) -> Any:
        """What one process would have in place of this nested value, with its masks and logits."""
        leaves = tf.nest.flatten(value)
        numeric = [
            leaf for leaf in leaves if isinstance(leaf, tf.Tensor) and leaf.dtype != tf.string
        ]
        scalars = [leaf for leaf in numeric if leaf.shape.rank == 0 and leaf.dtype.is_floating]
        batched = [leaf for leaf in numeric if leaf.shape.rank != 0]
        batched += [each for leaf in batched for each in internals.attached_to(leaf).values()]
        wholes = [*(self.mean(scalars) if scalars else ()), *self._concatenate(batched)]
        found = dict(zip(map(id, [*scalars, *batched]), wholes, strict=True))
        for leaf in batched:
            for name, attached in internals.attached_to(leaf).items():
                setattr(found[id(leaf)], name, found.get(id(attached)))
        return tf.nest.pack_sequence_as(value, [found.get(id(leaf), leaf) for leaf in leaves])

    def _concatenate(self, tensors: Sequence[Any]) -> list[Any]:
        if not tensors:
            return []
        wholes, starts = self.exchange.concatenate(tensors)

        def attach(whole: Any, own: Any, start: Any) -> Any:
            def backward(upstream: Any) -> Any:
                part = tf.convert_to_tensor(upstream)[start : start + tf.shape(own)[0]]
                return self.unweighted(tf.ensure_shape(part, own.shape))

            return _differentiable(lambda _: (tf.identity(whole), backward), [own])[0]

        return [
            attach(whole, own, starts[index]) if own.dtype.is_floating else whole
            for index, (whole, own) in enumerate(zip(wholes, tensors, strict=True))
        ]


def _differentiable(function: Callable[..., Any], inputs: Sequence[Any]) -> list[Any]:
    return list(tf.nest.flatten(tf.custom_gradient(function)(*inputs)))
