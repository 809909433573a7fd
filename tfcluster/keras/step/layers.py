"""Keras's layers whose output for one row depends on the other rows of the batch."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfcluster.keras import tensors
from tfcluster.keras.step.patching import Patch, suspended
from tfcluster.keras.step.share import Share

# They mix rows, or draw numbers for the whole batch that `randomness.py` would take for a row's.
_ON_THE_WHOLE_BATCH = ("AugMix", "CutMix", "MixUp", "Mosaic", "RandAugment", "RandomGaussianBlur")


def patches(share: Share) -> list[Patch]:
    def augment(original: Callable[..., Any], layer: Any, data: Any, training: Any = True) -> Any:
        if not training:
            return original(layer, data, training=training)
        with suspended():
            whole = original(layer, share.whole(data), training=training)
        return tensors.slice_rows(whole, share.offset, share.rows)

    def vectorize(original: Callable[..., Any], layer: Any, inputs: Any) -> Any:
        """Without a set length, texts are padded to the batch's longest."""
        tokens = original(layer, inputs)
        if not isinstance(tokens, tf.Tensor) or tokens.shape.rank < 2:
            return tokens
        if tokens.shape[-1] is not None and not tf.executing_eagerly():
            return tokens
        width = tf.shape(tokens)[-1:]
        (widths,), _ = share.exchange.concatenate([width])
        margin = tf.maximum(tf.reduce_max(widths) - width[0], 0)
        return tf.pad(tokens, [*[[0, 0]] * (tokens.shape.rank - 1), [0, margin]])

    augmenting = filter(None, (getattr(keras.layers, name, None) for name in _ON_THE_WHOLE_BATCH))
    return [
        *(Patch(each, "call", augment) for each in augmenting),
        Patch(keras.layers.TextVectorization, "call", vectorize),
    ]
