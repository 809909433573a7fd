"""Many flat arrays, read as if they were one, without the copy that joining them would take."""

import bisect
import itertools
from collections.abc import Sequence

from tfcluster.sync.values.arrays import Array


class Concatenation:
    def __init__(self, arrays: Sequence[Array]) -> None:
        self._arrays = arrays
        self._starts = [0, *itertools.accumulate(map(len, arrays))]
        self.size = self._starts[-1]

    def read(self, start: int, out: Array) -> None:
        """Fills `out` with the elements from `start` on, converted to its dtype."""
        index, done = bisect.bisect_right(self._starts, start) - 1, 0
        while done < len(out):
            first = start + done - self._starts[index]
            piece = self._arrays[index][first : first + len(out) - done]
            out[done : done + len(piece)] = piece
            index, done = index + 1, done + len(piece)

    def view(self, start: int, scratch: Array) -> Array:
        """What `read` would put into `scratch`, but in place where one array has all of it."""
        index = bisect.bisect_right(self._starts, start) - 1
        if len(scratch) and start + len(scratch) <= self._starts[index + 1]:
            array, first = self._arrays[index], start - self._starts[index]
            if array.dtype == scratch.dtype:
                return array[first : first + len(scratch)]
        self.read(start, scratch)
        return scratch
