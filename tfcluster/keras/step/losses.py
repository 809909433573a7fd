"""Makes each worker's loss such that the mean over the workers, by rows, is one process's loss."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfcluster.keras import inspection, internals
from tfcluster.keras.step.patching import Patch, on_subclasses, suspended
from tfcluster.keras.step.share import Share

_MEANS = ("sum_over_batch_size", "mean")
_UNREDUCED = (None, "none")


def patches(share: Share, used: list[Any], is_stock_loss: bool) -> list[Patch]:
    """`is_stock_loss` says that Keras itself adds the losses up. Each is added to `used`."""

    def call(original: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        if internals.is_container(loss) or (loss.reduction in _UNREDUCED and not is_stock_loss):
            return original(loss, *args, **kwargs)
        if loss not in used:
            used.append(loss)
        y_pred = args[1] if len(args) > 1 else kwargs.get("y_pred")
        with suspended():
            if loss.reduction not in ("sum", *_MEANS) or needs_whole_batch(loss, y_pred):
                args, kwargs = share.whole((args, kwargs))
                return original(loss, *args, **kwargs)
            value, terms = _with_terms(loss, lambda: original(loss, *args, **kwargs))
        if loss.reduction == "sum":
            return share.unweighted(value)
        return _renormalized(share, value, terms, internals.mask_of(y_pred))

    return on_subclasses(keras.losses.Loss, "__call__", call)


def needs_whole_batch(loss_or_metric: Any, y_pred: Any) -> bool:
    """Keras's functions reduce the last axis, which for a vector is that of the rows."""
    is_vector = isinstance(y_pred, tf.Tensor) and y_pred.shape.rank == 1
    return is_vector or not inspection.goes_row_by_row(loss_or_metric)


def _with_terms(loss: Any, compute: Callable[[], Any]) -> tuple[Any, Any]:
    """Also returns the values that the loss has reduced, which may bring a mask of their own."""
    call, seen = loss.call, []

    def recording(*args: Any) -> Any:
        seen.append(call(*args))
        return seen[-1]

    loss.call = recording
    try:
        return compute(), seen[-1]
    finally:
        del loss.call


def _renormalized(share: Share, value: Any, terms: Any, mask: Any) -> Any:
    """A mean is over the terms that are not masked, of which some rows have more than others."""
    masks = [
        tf.cast(each, tf.bool) for each in (mask, internals.mask_of(terms)) if each is not None
    ]
    if masks:
        count = tf.math.count_nonzero(masks[0] & masks[-1])
    elif share.is_own_batch and terms.shape.rank > 1:  # each worker pads to its own length
        count = tf.size(terms)
    else:
        return value
    per_row = tf.cast(count, tf.float64) / tf.cast(share.rows, tf.float64)
    return value * tf.cast(tf.math.divide_no_nan(per_row, *share.mean([per_row])), value.dtype)
