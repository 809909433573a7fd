"""Gives `BatchNormalization(synchronized=True)` the mean and variance of the whole batch."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfcluster.keras import internals
from tfcluster.keras.step.patching import Patch
from tfcluster.keras.step.share import Share


def patches(share: Share, local: list[Any]) -> list[Patch]:
    """Each layer that learns from this worker's rows alone is added to `local`."""

    def moments(original: Callable[..., Any], layer: Any, inputs: Any, mask: Any) -> Any:
        own = original(layer, inputs, mask)
        if not layer.synchronized:
            if layer not in local:
                local.append(layer)
            return own
        mean, variance = (tf.cast(each, tf.float64) for each in own)
        count = tf.size(inputs) if mask is None else tf.math.count_nonzero(mask)
        per_row = tf.cast(count, tf.float64) / tf.cast(share.rows, tf.float64)
        sums = [per_row, per_row * mean, per_row * (variance + tf.square(mean))]
        per_row, first, second = share.mean(sums)
        mean = tf.math.divide_no_nan(first, per_row)
        variance = tf.maximum(tf.math.divide_no_nan(second, per_row) - tf.square(mean), 0)
        return tf.cast(mean, own[0].dtype), tf.cast(variance, own[1].dtype)

    if not internals.can_replace_moments():
        return []
    return [Patch(keras.layers.BatchNormalization, internals.MOMENTS, moments)]
