"""Makes metrics those of the whole batch, by the time that a step reads them.

Keras's own keep sums, so what each worker adds is summed. Any other may keep a maximum, or a mean
of batches, and so is given the whole batch on every worker.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfcluster.keras import internals
from tfcluster.keras.step.losses import needs_whole_batch
from tfcluster.keras.step.patching import Patch, on_subclasses, suspended
from tfcluster.keras.step.share import Share
from tfcluster.keras.step.updates import Updates


def patches(share: Share, updates: Updates) -> list[Patch]:
    def update_state(original: Callable[..., Any], metric: Any, *args: Any, **kwargs: Any) -> Any:
        if internals.is_container(metric):
            return original(metric, *args, **kwargs)
        is_tracker = type(metric) in (keras.metrics.Mean, keras.metrics.Sum)
        y_pred = args[1] if len(args) > 1 else kwargs.get("y_pred")
        with suspended():
            if not is_tracker and needs_whole_batch(metric, y_pred):
                updates.commit()  # it may read the optimizer
                args, kwargs = share.whole((args, kwargs))
                return original(metric, *args, **kwargs)
            updates.watch(metric.variables)
            if type(metric) is keras.metrics.Mean:
                args, kwargs = _weighted_by_rows(share, *args, **kwargs), {}
            original(metric, *args, **kwargs)
            updates.watch(metric.variables, is_new=True)  # some make them at their first update
            updates.commit_if_nested()
        return None

    def result(original: Callable[..., Any], metric: Any) -> Any:
        updates.commit()
        return original(metric)

    base = keras.metrics.Metric
    return on_subclasses(base, "update_state", update_state) + on_subclasses(base, "result", result)


def _weighted_by_rows(share: Share, values: Any, sample_weight: Any = None) -> tuple[Any, ...]:
    """One number for a batch counts once, so the workers' numbers must count once together."""
    if sample_weight is None and tf.convert_to_tensor(values).shape.rank == 0:
        return values, tf.cast(share.weight, tf.float32)
    return values, sample_weight
