"""The memory that a collective returns. It is the caller's alone, and never the workspace."""

import numpy as np

from tfcluster.sync.transport import recycling
from tfcluster.sync.values.arrays import Array

_RECYCLED_BYTES = 1 << 20
_ALIGNMENT = 16  # enough for any dtype


def new_result(nbytes: int) -> Array:
    if nbytes < _RECYCLED_BYTES:
        return np.empty(nbytes, np.uint8)
    return recycling.empty((nbytes,), np.dtype(np.uint8))


def padded(nbytes: int) -> int:
    """The room to give something, so that what follows it is aligned."""
    return nbytes + -nbytes % _ALIGNMENT
