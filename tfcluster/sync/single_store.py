"""A variable that is one block on one server: each operation is one step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfcluster.sync import graph
from tfcluster.sync.graph import Tensor, after, feed, raw
from tfcluster.sync.layout import Layout, is_split
from tfcluster.sync.lines import Line
from tfcluster.sync.link import Array, Program, ints, string
from tfcluster.sync.servers import Servers
from tfcluster.sync.session import Plan
from tfcluster.sync.store import DENSE_UPDATES, ROW_UPDATES


class SingleStore:
    def __init__(self, servers: Servers, layout: Layout) -> None:
        (block,) = layout.blocks
        self.layout = layout
        self._servers = servers
        self._link = servers.links[block.server]
        self._handle = string(self._link.handle(block.name))
        self._traits = layout.dtype, graph.BULK if is_split(layout.nbytes) else graph.BRIEF

    def read(self, consistent: bool) -> Array:
        return self._run((_read, *self._traits, consistent))[0]

    def gather(self, rows: Array, consistent: bool) -> Array:
        return self._run((_gather, *self._traits, consistent), rows)[0]

    def update(self, kind: str, value: Array, donated: bool = False) -> None:
        self._run((_update, *self._traits, kind), value)

    def update_rows(self, kind: str, rows: Array, values: Array) -> None:
        self._run((_update_rows, *self._traits, kind), rows, values)

    def fetch_add(self, value: Array) -> Array:
        return self._run((_fetch_add, *self._traits), value)[0]

    def compare_and_swap(self, old: Array, new: Array) -> Array:
        """Returns the value that it found."""
        return self._run((_compare_and_swap, *self._traits), old, new)[0]

    def _run(self, program: Program, *feeds: Array) -> list[Array]:
        def work(line: Line) -> list[Array]:
            keys = ints(line.key, line.next_ticket())
            return self._link.run(line, program, keys, self._handle, *feeds)

        return self._servers.call(self._link, work, self._servers.deadline())


class _Step:
    """What the steps share: the caller's line and ticket, the variable, and its section."""

    def __init__(self, section: str, *inputs: Tensor) -> None:
        keys, handle = feed(tf.int64), feed(tf.string)
        self._feeds = [keys, handle, *inputs]
        self._line, self._ticket = graph.unpack(keys, 2)
        self.variable = graph.resource(handle)
        self._section = section
        self._inputs = [self.variable, *inputs]

    def reading(self, consistent: bool, read: Callable[[], Tensor]) -> Plan:
        # Row updates do not take the variable's own lock, so a plain read could see half of one.
        if not consistent:
            return self._feeds, [read()]
        result = []

        def body() -> list[Tensor]:
            result.append(read())
            return result

        with after(graph.exclusive(self._section, self._line, self._inputs, body)):
            return self._feeds, [raw.Identity(input=result[0])]

    def writing(self, write: Callable[[], Tensor]) -> Plan:
        receipts = graph.numbers()

        def body() -> list[Tensor]:
            return [graph.once(receipts, self._line, self._ticket, lambda: [write()])]

        return self._feeds, [graph.exclusive(self._section, self._line, self._inputs, body)]

    def exchanging(self, dtype: np.dtype[Any], change: Callable[[Tensor], Tensor]) -> Plan:
        """Fetches the old value. It is kept on the server, for a step that is sent again."""
        texts = graph.texts()

        def write() -> Tensor:
            old = raw.ReadVariableOp(resource=self.variable, dtype=dtype)
            with after(texts.put(self._line, raw.SerializeTensor(tensor=old))):
                return change(old)

        with after(*self.writing(write)[1]):
            return self._feeds, [raw.ParseTensor(serialized=texts.get(self._line), out_type=dtype)]


def _read(dtype: np.dtype[Any], section: str, consistent: bool) -> Plan:
    step = _Step(section)
    return step.reading(consistent, lambda: raw.ReadVariableOp(resource=step.variable, dtype=dtype))


def _gather(dtype: np.dtype[Any], section: str, consistent: bool) -> Plan:
    rows = feed(tf.int64)
    step = _Step(section, rows)
    return step.reading(
        consistent, lambda: raw.ResourceGather(resource=step.variable, indices=rows, dtype=dtype)
    )


def _update(dtype: np.dtype[Any], section: str, kind: str) -> Plan:
    value = feed(dtype)
    step = _Step(section, value)
    return step.writing(lambda: DENSE_UPDATES[kind](resource=step.variable, value=value))


def _update_rows(dtype: np.dtype[Any], section: str, kind: str) -> Plan:
    rows, values = feed(tf.int64), feed(dtype)
    step = _Step(section, rows, values)
    return step.writing(
        lambda: ROW_UPDATES[kind](resource=step.variable, indices=rows, updates=values)
    )


def _fetch_add(dtype: np.dtype[Any], section: str) -> Plan:
    value = feed(dtype)
    step = _Step(section, value)
    return step.exchanging(
        dtype, lambda _: raw.AssignAddVariableOp(resource=step.variable, value=value)
    )


def _compare_and_swap(dtype: np.dtype[Any], section: str) -> Plan:
    expected, new = feed(dtype), feed(dtype)
    step = _Step(section, expected, new)

    def swap(old: Tensor) -> Tensor:
        return graph.when(
            tf.reshape(raw.Equal(x=old, y=expected), []),
            lambda: [raw.AssignVariableOp(resource=step.variable, value=new)],
        )

    return step.exchanging(dtype, swap)
