"""Wraps parts of segments as resource variables on this process's own server, without a copy."""

import mmap
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from tfcluster.sync.rpc import graph
from tfcluster.sync.rpc.graph import feed, raw
from tfcluster.sync.rpc.link import string, strings
from tfcluster.sync.rpc.session import FeedsAndFetches, Session, Step
from tfcluster.sync.transport.block_io import destroy_blocks
from tfcluster.sync.values.arrays import Array

_TIMEOUT = 60.0


class Views:
    def __init__(self, task: str, address: str) -> None:
        self._session = Session(address, [task], _TIMEOUT)
        self._steps: dict[np.dtype[Any], Step] = {}
        self._destroy = self._session.compile(lambda: destroy_blocks(1))
        self._nothing = self._session.compile(lambda: ([], [tf.no_op()]))
        self._array: Array | None = None
        self._retired: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()

    def add(self, memory: mmap.mmap, offset: int, shape: list[int], dtype: str, at: bytes) -> None:
        """Raises OSError if this TensorFlow does not share the memory in both directions."""
        array: Array = np.ndarray(shape, np.dtype(dtype), memory, offset)
        if array.dtype not in self._steps:
            step = self._session.compile(lambda: self._wrap(array.dtype))
            self._try_out(step, array.dtype, at)
            self._steps[array.dtype] = step
        self._assign(self._steps[array.dtype], array, at)

    def remove(self, memory: mmap.mmap, handles: set[bytes]) -> None:
        for handle in handles:
            self._destroy(strings([handle]))
        self._retired.add(memory)

    def release_retired(self) -> bool:
        """Returns whether a retired segment is still mapped.

        TensorFlow drops its reference to an array only when Python next runs some step.
        """
        if self._retired:
            self._nothing()
        return bool(self._retired)

    def _assign(self, step: Step, array: Array, handle: bytes) -> None:
        self._array = array
        try:
            step(string(handle))
        finally:
            self._array = None

    def _wrap(self, dtype: np.dtype[Any]) -> FeedsAndFetches:
        handle = feed(tf.string)
        value = tf.numpy_function(lambda: self._array, [], tf.as_dtype(dtype))
        return [handle], [raw.AssignVariableOp(resource=graph.resource(handle), value=value)]

    def _try_out(self, wrap: Step, dtype: np.dtype[Any], handle: bytes) -> None:
        """No document promises that either op avoids a copy, and a copy would be a wrong value."""

        def fill() -> FeedsAndFetches:
            at = feed(tf.string)
            view = raw.ReadVariableOp(resource=graph.resource(at), dtype=dtype)
            return [at], [graph.overwrite(view, tf.constant(np.ones((3, 5), dtype)))]

        sample: Array = np.ndarray((3, 5), dtype, mmap.mmap(-1, mmap.PAGESIZE))
        self._assign(wrap, sample, handle)
        try:
            self._session.compile(fill)(string(handle))
        finally:
            self._destroy(strings([handle]))
        if not sample.all():
            raise OSError(f"this TensorFlow copies arrays of {dtype}")
