"""The arithmetic of an all-reduce."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfcluster.sync.values.arrays import Array

OPS: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}


def result_dtype(op: str, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Raises TypeError if the op is not defined for the dtype."""
    if op in ("min", "max") and dtype.kind == "c":
        raise TypeError(f'Complex numbers have no order, so all_reduce has no "{op}" of {dtype}.')
    if op == "mean" and dtype.kind in "biu":
        return np.dtype(np.float64)
    return np.dtype(np.int64) if op == "sum" and dtype.kind == "b" else dtype


def check_compression(compression: object) -> None:
    if compression not in (None, "bfloat16"):
        raise ValueError(f'compression must be None or "bfloat16", not {compression!r}.')


class Reduction:
    """Reduces the values of `count` members into `dtype`. Partial results are of dtype `wide`."""

    def __init__(self, op: str, dtype: np.dtype[Any], count: int, compresses: bool) -> None:
        is_half = dtype.name in ("float16", "bfloat16")
        self.dtype = dtype
        self.wide = np.dtype(np.float32) if is_half and OPS[op] is np.add else dtype
        self.wire: np.dtype[Any] | None = None
        """What values are rounded to between hosts."""
        if compresses and dtype == np.float32:
            import ml_dtypes

            self.wire = np.dtype(ml_dtypes.bfloat16)
        self._function, self._divisor = OPS[op], count if op == "mean" else 1

    def combine(self, parts: Sequence[Array], out: Array) -> None:
        """From left to right, since the order decides the rounding. There are two or more."""
        self._function(parts[0], parts[1], out)
        for part in parts[2:]:
            self._function(out, part, out)

    def finish(self, total: Array, out: Array) -> None:
        """`total` has every member's value in it. It may be `out`."""
        if self._divisor != 1:
            np.divide(total, self._divisor, out, dtype=self.wide, casting="unsafe")
        elif total is not out:
            out[:] = total
