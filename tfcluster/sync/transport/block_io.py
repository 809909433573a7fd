"""Moves single blocks between numpy arrays and resource variables on a server.

No guarantee depends on how: nobody sees what is written here until a later step commits it.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from tfcluster.sync.operations.call_threads import CallThread
from tfcluster.sync.rpc import graph
from tfcluster.sync.rpc.graph import feed, raw
from tfcluster.sync.rpc.link import Program, ServerLink, ints, string, strings
from tfcluster.sync.rpc.session import FeedsAndFetches
from tfcluster.sync.values.arrays import Array, Dtypes
from tfcluster.sync.values.layout import BLOCK_BYTES

INLINE_BYTES = 4 << 20
"""Up to this size, feeding a remote session is faster than the further round trips of a relay."""

_STEP_BYTES = BLOCK_BYTES
"""A server holds what is on its way twice, and each of its threads keeps such memory for reuse."""

_BLOCKS_A_STEP = 4
_GROUP_SIZES = 64, 8, 1  # each takes a graph of its own, which a server keeps for ever


NamedArrays = Sequence[tuple[str, Array]]
"""The names of resource variables, each with an array."""


class Transport(Protocol):
    def run(
        self, thread: CallThread, link: ServerLink, program: Program, *feeds: Array, nbytes: int
    ) -> list[Any]:
        """Like `link.run`, for a step that is fed or fetches so many bytes. Several run at a time.

        The feeds may be read until the step ends, and may reach the server after it has begun.
        """


def put(transport: Transport, thread: CallThread, link: ServerLink, arrays: NamedArrays) -> None:
    """Creates or replaces the resource variables."""
    for batch in batches(arrays):
        handles, values = _handles_and_arrays(link, batch)
        program = put_blocks, dtypes_of(values)
        transport.run(thread, link, program, handles, *values, nbytes=total_bytes(values))


def get(transport: Transport, thread: CallThread, link: ServerLink, arrays: NamedArrays) -> None:
    """Copies the resource variables into the arrays."""
    for batch in batches(arrays):
        handles, outs = _handles_and_arrays(link, batch)
        program = read_blocks, dtypes_of(outs)
        copy_each(outs, transport.run(thread, link, program, handles, nbytes=total_bytes(outs)))


def put_small(thread: CallThread, link: ServerLink, arrays: NamedArrays) -> None:
    """Like `put`, with many blocks in one step."""
    for handles, values in _groups(link, arrays):
        link.run(thread, (put_blocks, dtypes_of(values)), handles, *values)


def get_small(thread: CallThread, link: ServerLink, arrays: NamedArrays) -> None:
    for handles, outs in _groups(link, arrays):
        copy_each(outs, link.run(thread, (read_blocks, dtypes_of(outs)), handles))


def dtypes_of(arrays: Sequence[Array]) -> Dtypes:
    return tuple(array.dtype for array in arrays)


def total_bytes(arrays: Sequence[Array]) -> int:
    return sum(array.nbytes for array in arrays)


def copy_each(outs: Sequence[Array], values: Sequence[Array]) -> None:
    for out, value in zip(outs, values, strict=True):
        out[...] = value


def _handles_and_arrays(link: ServerLink, arrays: NamedArrays) -> tuple[Array, list[Array]]:
    return strings([link.handle(name) for name, _ in arrays]), [array for _, array in arrays]


def _groups(link: ServerLink, arrays: NamedArrays) -> Iterator[tuple[Array, list[Array]]]:
    """The handles and the arrays of blocks of one dtype."""
    for dtype in {array.dtype for _, array in arrays}:
        alike = [pair for pair in arrays if pair[1].dtype == dtype]
        for part in _slices(len(alike)):
            yield _handles_and_arrays(link, alike[part])


def _slices(count: int) -> Iterator[slice]:
    start = 0
    for size in _GROUP_SIZES:
        while count - start >= size:
            yield slice(start, start := start + size)


def batches(arrays: NamedArrays) -> list[NamedArrays]:
    count = blocks_a_step([array for _, array in arrays])
    return [arrays[start : start + count] for start in range(0, len(arrays), count)]


def blocks_a_step(arrays: Sequence[Array]) -> int:
    largest = max([1, *(array.nbytes for array in arrays)])
    return max(1, min(_BLOCKS_A_STEP, _STEP_BYTES // largest))


def put_zeros(
    thread: CallThread, link: ServerLink, name: str, shape: Sequence[int], dtype: np.dtype[Any]
) -> None:
    link.run(thread, (_zeros, dtype), string(link.handle(name)), ints(*shape))


def destroy(thread: CallThread, link: ServerLink, names: Sequence[str]) -> None:
    handles = [link.handle(name) for name in names]
    (many, few, _), start = _GROUP_SIZES, 0
    while start < len(handles):
        size = few if len(handles) - start <= few else many
        # Unlike a transfer, destroying twice costs nothing. So a group is padded with repeats, and
        # takes one step where `_slices` would take several.
        group = (handles[start : start + size] * size)[:size]
        link.run(thread, (destroy_blocks, size), strings(group))
        start += size


def read_blocks(dtypes: Dtypes) -> FeedsAndFetches:
    handles = feed(tf.string)
    pairs = zip(graph.resources(handles, len(dtypes)), dtypes, strict=True)
    return [handles], [raw.ReadVariableOp(resource=block, dtype=dtype) for block, dtype in pairs]


def put_blocks(dtypes: Dtypes) -> FeedsAndFetches:
    handles, values = feed(tf.string), [feed(dtype) for dtype in dtypes]
    pairs = zip(graph.resources(handles, len(dtypes)), values, strict=True)
    return [handles, *values], [raw.AssignVariableOp(resource=r, value=v) for r, v in pairs]


def _zeros(dtype: np.dtype[Any]) -> FeedsAndFetches:
    handle, shape = feed(tf.string), feed(tf.int64)
    zeros = raw.Fill(dims=shape, value=tf.constant(np.zeros((), dtype)))
    return [handle, shape], [raw.AssignVariableOp(resource=graph.resource(handle), value=zeros)]


def destroy_blocks(count: int) -> FeedsAndFetches:
    handles = feed(tf.string)
    return [handles], [raw.DestroyResourceOp(resource=r) for r in graph.resources(handles, count)]
