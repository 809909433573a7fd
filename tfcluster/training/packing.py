"""Lays a model's variables end to end, so that many small tensors travel as one."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise, zip_longest
from typing import Any

import numpy as np
import tensorflow as tf

from tfcluster.sync.values.arrays import Array
from tfcluster.sync.values.layout import ALIGNMENT

_IN_CACHE = 1 << 16  # elements


def spans(shapes: Iterable[Sequence[int]]) -> list[slice]:
    return [slice(*pair) for pair in pairwise(accumulate(map(math.prod, shapes), initial=0))]


def common_dtype(values: Iterable[Any]) -> np.dtype[Any]:
    wide = any(tf.as_dtype(value.dtype) == tf.float64 for value in values)
    return np.dtype(np.float64 if wide else np.float32)


def flat_view(value: Any, dtype: np.dtype[Any]) -> Array:
    """Of a variable or a tensor. On the CPU, and in its own dtype, this copies nothing."""
    return np.asarray(tf.cast(tf.convert_to_tensor(value), dtype)).reshape(-1)


def unpack(flat: Array, like: Sequence[Any]) -> Iterator[Any]:
    """Tensors with the shapes and dtypes of `like`, in memory of their own."""
    whole = None
    for each, span in zip(like, spans(each.shape for each in like), strict=True):
        size, shape = span.stop - span.start, tuple(each.shape)
        if size < _IN_CACHE or flat.ctypes.data % ALIGNMENT:  # TensorFlow would abort on that
            value = tf.convert_to_tensor(flat[span].reshape(shape))
        else:
            # Converting an array copies it twice. This wraps it, and then copies once.
            with tf.device("/device:CPU:0"):
                if whole is None:
                    whole = tf.experimental.dlpack.from_dlpack(flat.__dlpack__())
                value = tf.slice(whole, [span.start], [size])
                if np.may_share_memory(np.asarray(value), flat):
                    value = tf.raw_ops.DeepCopy(x=value)
                value = tf.reshape(value, shape)
        yield tf.cast(value, each.dtype)


class Packing:
    """Takes the floating-point variables. The rest are seeds and counters, each worker's own."""

    def __init__(self, variables: Iterable[Any]) -> None:
        self._variables = []
        for variable in {id(each): each for each in variables}.values():
            if not hasattr(variable, "assign"):
                raise TypeError(
                    f"share takes tf.Variables or Keras variables, not {type(variable).__name__}. "
                    "Pass model.variables."
                )
            if tf.as_dtype(variable.dtype).is_complex:
                raise TypeError(
                    f'Variable "{_name(variable)}" is complex, which share cannot hold.'
                )
            if tf.as_dtype(variable.dtype).is_floating:
                self._variables.append(variable)
        if not self._variables:
            raise ValueError("There is no floating-point variable to share. Build the model first.")
        self.dtype = common_dtype(self._variables)
        self._spans = spans(variable.shape for variable in self._variables)
        self.size = self._spans[-1].stop
        self._unbounded = {
            id(each) for each in self._variables if np.isinf(flat_view(each, self.dtype)).any()
        }

    def describe(self) -> list[list[str]]:
        """A name and a kind for each. Only kinds must agree, as Keras numbers its own names."""
        return [
            [_name(v), f"{tf.as_dtype(v.dtype).name} {json.dumps([*v.shape])}"]
            for v in self._variables
        ]

    def differences(self, others: list[list[str]]) -> Iterator[str]:
        for ours, theirs in zip_longest(self.describe(), others):
            if not ours:
                yield f"it lacks variable {theirs[0]} ({theirs[1]})"
            elif not theirs:
                yield f'it has a further variable "{ours[0]}" ({ours[1]})'
            elif ours[1] != theirs[1]:
                yield f'its variable "{ours[0]}" is {ours[1]}, and not {theirs[1]}'

    def pack(self) -> Array:
        return np.concatenate([flat_view(variable, self.dtype) for variable in self._variables])

    def change_since(self, base: Array, weights: float, statistics: float) -> Array:
        """Turns `base` into the change since then, in place, times the factor for each kind."""
        for variable, span in zip(self._variables, self._spans, strict=True):
            factor = weights if variable.trainable else statistics
            now, before = flat_view(variable, self.dtype), base[span]
            if id(variable) in self._unbounded:  # such as a mask: -inf minus -inf would be NaN
                same = now == before
                now, before[same] = np.where(same, 0, now), 0
            for start in range(0, len(now), _IN_CACHE):
                piece = before[start : start + _IN_CACHE]
                np.subtract(now[start : start + _IN_CACHE], piece, out=piece)
                if factor != 1:
                    piece *= factor
        return base

    def load(self, flat: Array) -> None:
        """Sets the variables. `flat` is changed to what they then hold, after rounding."""
        if self.size < _IN_CACHE:
            self._assign_in_one_call(tf.convert_to_tensor(flat))
        else:
            self._assign(unpack(flat, self._variables))
        for variable, span in zip(self._variables, self._spans, strict=True):
            if tf.as_dtype(variable.dtype) != self.dtype:
                flat[span] = flat_view(variable, self.dtype)

    @cached_property
    def _assign_in_one_call(self) -> Any:
        """For a small model, whose eager ops would take longer than the round trip to the ps."""

        def assign(flat: Any) -> None:
            parts = tf.split(flat, [span.stop - span.start for span in self._spans])
            pairs = zip(parts, self._variables, strict=True)
            self._assign(tf.cast(tf.reshape(part, v.shape), v.dtype) for part, v in pairs)

        spec = tf.TensorSpec([self.size], self.dtype)
        return tf.function(assign, autograph=False).get_concrete_function(spec)

    def _assign(self, values: Iterable[Any]) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            if _name(variable).rpartition("/")[2].removesuffix(":0") == "moving_variance":
                value = tf.maximum(value, 0)  # a stale change can overshoot, and give NaN
            variable.assign(value)


def _name(variable: Any) -> str:
    return str(getattr(variable, "path", None) or variable.name)
