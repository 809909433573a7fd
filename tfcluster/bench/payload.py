"""The numbers that benchmarks move, and the check that they arrived."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tfcluster.sync.values.arrays import Array

ALIGNMENT = 64
"""TensorFlow copies a fed array that does not start at a multiple of this, as numpy's may not."""

EXACT_COUNT = 1 << 24
"""Where a float32 that counts up by one stops."""

# A prime period, so that a block in the wrong place shows.
_PERIOD = np.array([1, 2, 1, 1, 4, 2, 1], np.float32)
_CHUNK = len(_PERIOD) << 16


def vector(length: int) -> Array:
    """Powers of two, which float32 adds up without rounding."""
    memory = np.empty(length * 4 + ALIGNMENT, np.uint8)
    values = memory[-memory.ctypes.data % ALIGNMENT :][: length * 4].view(np.float32)
    chunk = np.tile(_PERIOD, _CHUNK // len(_PERIOD))
    for start in range(0, length, _CHUNK):
        values[start : start + _CHUNK] = chunk[: length - start]
    return values


def mismatch_in(parts: Iterable[Array], length: int, times: int) -> str | None:
    """Says how `parts`, end to end, differ from `vector(length)` added up `times` times."""
    # By chunks, since a second array as large as the first may not fit.
    chunk = vector(_CHUNK + len(_PERIOD)) * np.float32(min(times, EXACT_COUNT))
    position = 0
    for part in parts:
        for start in range(0, len(part), _CHUNK):
            found = part[start : start + _CHUNK]
            expected = chunk[position % len(_PERIOD) :][: len(found)]
            if mismatch := difference(found, expected, position):
                return mismatch
            position += len(found)
    return None if position == length else f"there are {position:,} elements, and not {length:,}"


def difference(found: Any, expected: Any, offset: int = 0) -> str | None:
    """Names the first element that differs. `expected` may be one number for all."""
    found, expected = np.broadcast_arrays(found, expected)
    wrong = np.flatnonzero(found != expected)
    if not len(wrong):
        return None
    what = f"element {offset + wrong[0]:,}" if found.ndim else "the value"
    return f"{what} is {found.flat[wrong[0]]}, and should be {expected.flat[wrong[0]]}"
