"""Moves single blocks between numpy arrays and resource variables on a server.

No guarantee depends on how: nobody sees what is written here until a later step commits it.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from tfcluster.sync import graph
from tfcluster.sync.graph import feed, raw
from tfcluster.sync.lines import Line
from tfcluster.sync.link import Array, Link, ints, string, strings
from tfcluster.sync.session import Plan

BULK_BYTES = 512 << 10
"""Up to this size a value travels with its step. Beyond it, more steps and a faster way pay."""

_BLOCKS_A_STEP = 4
_AT_ONCE = 8


Cargo = Sequence[tuple[str, Array]]
"""The names of resource variables, each with an array."""


class Transport(Protocol):
    """Its methods run on helper threads, several at a time."""

    def put(self, line: Line, link: Link, cargo: Cargo) -> None:
        """Creates or replaces the resource variables."""

    def get(self, line: Line, link: Link, cargo: Cargo) -> None:
        """Copies the resource variables into the arrays."""


class GrpcTransport:
    """Feeds and fetches through the server's own session: one step each, but slow for its size."""

    def put(self, line: Line, link: Link, cargo: Cargo) -> None:
        for name, value in cargo:
            link.run(line, (_put, value.dtype), string(link.handle(name)), value)

    def get(self, line: Line, link: Link, cargo: Cargo) -> None:
        for name, out in cargo:
            out[...] = link.run(line, (read_block, out.dtype), string(link.handle(name)))[0]


def batches(cargo: Cargo) -> list[Cargo]:
    """The blocks of one step travel side by side, with no gap for the next step to be set up."""
    return [cargo[start : start + _BLOCKS_A_STEP] for start in range(0, len(cargo), _BLOCKS_A_STEP)]


def put_zeros(
    line: Line, link: Link, name: str, shape: Sequence[int], dtype: np.dtype[Any]
) -> None:
    link.run(line, (_zeros, dtype), string(link.handle(name)), ints(*shape))


def destroy(line: Line, link: Link, names: Sequence[str]) -> None:
    handles = [link.handle(name) for name in names]
    for start in range(0, len(handles), _AT_ONCE):
        # Filled up with repeats, so that one graph serves every count.
        batch = (handles[start : start + _AT_ONCE] * _AT_ONCE)[:_AT_ONCE]
        link.run(line, (_destroy_batch,), strings(batch))


def read_block(dtype: np.dtype[Any]) -> Plan:
    handle = feed(tf.string)
    return [handle], [raw.ReadVariableOp(resource=graph.resource(handle), dtype=dtype)]


def _put(dtype: np.dtype[Any]) -> Plan:
    handle, value = feed(tf.string), feed(dtype)
    return [handle, value], [raw.AssignVariableOp(resource=graph.resource(handle), value=value)]


def _zeros(dtype: np.dtype[Any]) -> Plan:
    handle, shape = feed(tf.string), feed(tf.int64)
    zeros = raw.Fill(dims=shape, value=tf.constant(np.zeros((), dtype)))
    return [handle, shape], [raw.AssignVariableOp(resource=graph.resource(handle), value=zeros)]


def _destroy_batch() -> Plan:
    batch = feed(tf.string)
    return [batch], [raw.DestroyResourceOp(resource=r) for r in graph.resources(batch, _AT_ONCE)]


def destroy_one() -> Plan:
    handle = feed(tf.string)
    return [handle], [raw.DestroyResourceOp(resource=graph.resource(handle))]
