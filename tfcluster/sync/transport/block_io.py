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
from tfcluster.sync.rpc.link import ServerLink, ints, string, strings
from tfcluster.sync.rpc.session import FeedsAndFetches
from tfcluster.sync.values.arrays import Array

BULK_BYTES = 512 << 10
"""Up to this size a value travels with its step. A larger one is worth a transport."""

_BLOCKS_A_STEP = 4
_GROUP_SIZES = 64, 8, 1  # each takes a graph of its own, which a server keeps for ever


NamedArrays = Sequence[tuple[str, Array]]
"""The names of resource variables, each with an array."""


class Transport(Protocol):
    """Its methods run on call threads, several at a time."""

    def put(self, thread: CallThread, link: ServerLink, arrays: NamedArrays) -> None:
        """Creates or replaces the resource variables."""

    def get(self, thread: CallThread, link: ServerLink, arrays: NamedArrays) -> None:
        """Copies the resource variables into the arrays."""


class GrpcTransport:
    """Feeds and fetches through the server's own session: one step each, but slow for its size."""

    def put(self, thread: CallThread, link: ServerLink, arrays: NamedArrays) -> None:
        for pair in arrays:
            put_small(thread, link, [pair])

    def get(self, thread: CallThread, link: ServerLink, arrays: NamedArrays) -> None:
        for pair in arrays:
            get_small(thread, link, [pair])


def put_small(thread: CallThread, link: ServerLink, arrays: NamedArrays) -> None:
    """Like `Transport.put`, with many blocks in one step."""
    for handles, values in _groups(link, arrays):
        link.run(thread, (_put, values[0].dtype, len(values)), handles, *values)


def get_small(thread: CallThread, link: ServerLink, arrays: NamedArrays) -> None:
    for handles, outs in _groups(link, arrays):
        values = link.run(thread, (read_blocks, outs[0].dtype, len(outs)), handles)
        for out, value in zip(outs, values, strict=True):
            out[...] = value


def _groups(link: ServerLink, arrays: NamedArrays) -> Iterator[tuple[Array, list[Array]]]:
    """The handles and the arrays of blocks of one dtype."""
    for dtype in {array.dtype for _, array in arrays}:
        alike = [pair for pair in arrays if pair[1].dtype == dtype]
        for part in _slices(len(alike)):
            handles = strings([link.handle(name) for name, _ in alike[part]])
            yield handles, [array for _, array in alike[part]]


def _slices(count: int) -> Iterator[slice]:
    start = 0
    for size in _GROUP_SIZES:
        while count - start >= size:
            yield slice(start, start := start + size)


def batches(arrays: NamedArrays) -> list[NamedArrays]:
    """The blocks of one step travel side by side, with no gap for the next step to be set up."""
    return [
        arrays[start : start + _BLOCKS_A_STEP] for start in range(0, len(arrays), _BLOCKS_A_STEP)
    ]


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


def read_blocks(dtype: np.dtype[Any], count: int) -> FeedsAndFetches:
    handles = feed(tf.string)
    blocks = graph.resources(handles, count)
    return [handles], [raw.ReadVariableOp(resource=block, dtype=dtype) for block in blocks]


def _put(dtype: np.dtype[Any], count: int) -> FeedsAndFetches:
    handles, values = feed(tf.string), [feed(dtype) for _ in range(count)]
    pairs = zip(graph.resources(handles, count), values, strict=True)
    return [handles, *values], [raw.AssignVariableOp(resource=r, value=v) for r, v in pairs]


def _zeros(dtype: np.dtype[Any]) -> FeedsAndFetches:
    handle, shape = feed(tf.string), feed(tf.int64)
    zeros = raw.Fill(dims=shape, value=tf.constant(np.zeros((), dtype)))
    return [handle, shape], [raw.AssignVariableOp(resource=graph.resource(handle), value=zeros)]


def destroy_blocks(count: int) -> FeedsAndFetches:
    handles = feed(tf.string)
    return [handles], [raw.DestroyResourceOp(resource=r) for r in graph.resources(handles, count)]
