"""Copies large arrays on several threads, since one cannot use all of the memory's bandwidth."""

import os
from collections.abc import Sequence
from functools import partial

import numpy as np

from tfcluster.sync.operations.call_threads import CallThread, CallThreadPool
from tfcluster.sync.values.arrays import Array

_BYTES_PER_THREAD = 2 << 20
_MAX_THREADS = 8

Pair = tuple[Array, Array]


def copy_all(threads: CallThreadPool, pairs: Sequence[Pair]) -> None:
    """Copies each pair's second matrix into its first."""
    nbytes = sum(target.nbytes for target, _ in pairs)
    count = max(1, min(_threads(), nbytes // _BYTES_PER_THREAD))
    shares = [[_share(pair, index, count) for pair in pairs] for index in range(count)]
    items = [threads.start(partial(_copy, share)) for share in shares[1:]]
    _copy(shares[0])
    for item in items:
        while not item.wait(1):  # it only copies memory, so it needs no deadline
            pass
        item.take_result()


def _threads() -> int:
    allowed = os.environ.get("TF_NUM_INTEROP_THREADS", "")  # this task's share of the cores
    return min(int(allowed) if allowed.isdecimal() else os.cpu_count() or 1, _MAX_THREADS)


def _share(pair: Pair, index: int, count: int) -> Pair:
    axis = 0 if len(pair[0]) >= 8 * count else 1
    length = pair[0].shape[axis]
    where = (*[slice(None)] * axis, slice(length * index // count, length * (index + 1) // count))
    return pair[0][where], pair[1][where]


def _copy(pairs: Sequence[Pair], thread: CallThread | None = None) -> None:
    for target, source in pairs:
        np.copyto(target, source)
