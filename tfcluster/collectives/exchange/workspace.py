"""The memory through which the members on one host pass their data.

Its size does not depend on the values, which go through it in chunks that stay in the processor's
cache. It has no name, so it ends with the last process that has it mapped.
"""

import mmap
from typing import Any

import numpy as np

from tfcluster.sync.values.arrays import Array

_CHUNK_BYTES = 4 << 20  # smaller ones take more meetings than their better caching is worth
_ALL_CHUNKS_BYTES = 32 << 20
_BLOCK_BYTES = 1 << 20
_MOST_CHUNK_BYTES = 16 << 20
_ALL_SLOTS_BYTES = 1 << 19
_PAGE = 4096


def _sizes(members: int, hosts: int) -> tuple[int, int]:
    """Of a slot and of a chunk. A ring cuts each chunk once for each host, so those need more."""
    slot = max(_ALL_SLOTS_BYTES // members // _PAGE, 1) * _PAGE
    if hosts > 1:
        return slot, min(hosts * _BLOCK_BYTES, _MOST_CHUNK_BYTES)
    return slot, min(_CHUNK_BYTES, max(_ALL_CHUNKS_BYTES // members // _PAGE * _PAGE, _BLOCK_BYTES))


def workspace_bytes(members: int, hosts: int) -> int:
    slot, chunk = _sizes(members, hosts)
    return 2 * members * slot + (members + 2) * chunk


class Workspace:
    """Each of the host's members has two slots for small values, and a row for a chunk.

    Two more rows hold results.
    """

    def __init__(self, memory: mmap.mmap, members: int, hosts: int) -> None:
        self.slot_bytes, self.chunk_bytes = _sizes(members, hosts)
        self._memory, self._members = memory, members
        self._rows_start = 2 * members * self.slot_bytes
        self._turn = 0

    def slots(self, number: int, offset: int, count: int, dtype: np.dtype[Any]) -> Array:
        """A part of each member's slot for the round of this number.

        Rounds use the two slots in turn, since one member may start the next round while another
        still reads this one. None can get further ahead than that.
        """
        offset += number % 2 * self._members * self.slot_bytes
        strides = self.slot_bytes, dtype.itemsize
        return np.ndarray((self._members, count), dtype, self._memory, offset, strides)

    def inputs(self, count: int, dtype: np.dtype[Any]) -> Array:
        strides = self.chunk_bytes, dtype.itemsize
        return np.ndarray((self._members, count), dtype, self._memory, self._rows_start, strides)

    def result(self, which: int, count: int, dtype: np.dtype[Any]) -> Array:
        offset = self._rows_start + (self._members + which) * self.chunk_bytes
        return np.ndarray(count, dtype, self._memory, offset)

    def next_result(self, count: int) -> Array:
        """The two result rows in turn, so that one can be filled while the other is being read."""
        self._turn += 1
        return self.result(self._turn % 2, count, np.dtype(np.uint8))
