"""A variable that is one block on one server: each operation is one step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfcluster.sync.operations.call_threads import CallThread
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.rpc import graph
from tfcluster.sync.rpc.graph import Tensor, after, feed, raw
from tfcluster.sync.rpc.link import Program, string
from tfcluster.sync.rpc.servers import Servers
from tfcluster.sync.rpc.session import FeedsAndFetches
from tfcluster.sync.transport import block_io
from tfcluster.sync.values.arrays import Array
from tfcluster.sync.values.layout import Layout, is_sharded
from tfcluster.sync.variables.storage.store import DENSE_UPDATES, ROW_UPDATES


class SingleStore:
    def __init__(self, servers: Servers, layout: Layout) -> None:
        (block,) = layout.blocks
        self._name = block.name
        self.layout = layout
        self._servers = servers
        self._link = servers.links[block.server]
        self._handle = string(self._link.handle(block.name))
        self._section = graph.BULK if is_sharded(layout.nbytes) else graph.BRIEF

    def create(self, value: Array | None, deadline: Deadline) -> None:
        if value is None:
            value = np.zeros(self.layout.matrix, self.layout.dtype)
        arrays = [(self._name, value)]
        self._servers.call(
            self._link, lambda thread: block_io.put_small(thread, self._link, arrays), deadline
        )

    def destroy(self, deadline: Deadline) -> None:
        self._run((_destroy, self._section), deadline)

    def read(self, consistent: bool, deadline: Deadline) -> Array:
        return self._run((_read, self.layout.dtype, self._section, consistent), deadline)[0]

    def gather(self, rows: Array, consistent: bool, deadline: Deadline) -> Array:
        return self._run((_gather, self.layout.dtype, self._section, consistent), deadline, rows)[0]

    def update(self, kind: str, value: Array, donated: bool, deadline: Deadline) -> None:
        self._write((_update, self.layout.dtype, self._section, kind), deadline, value)

    def update_rows(self, kind: str, rows: Array, values: Array, deadline: Deadline) -> None:
        self._write((_update_rows, self.layout.dtype, self._section, kind), deadline, rows, values)

    def fetch_add(self, value: Array, deadline: Deadline) -> Array:
        return self._write((_fetch_add, self.layout.dtype, self._section), deadline, value)[0]

    def compare_and_swap(self, old: Array, new: Array, deadline: Deadline) -> Array:
        """Returns the value that it found."""
        program = _compare_and_swap, self.layout.dtype, self._section
        return self._write(program, deadline, old, new)[0]

    def _run(self, program: Program, deadline: Deadline, *feeds: Array) -> list[Array]:
        return self._servers.run(self._link, program, deadline, self._handle, *feeds)

    def _write(self, program: Program, deadline: Deadline, *feeds: Array) -> list[Array]:
        # A caller that is interrupted may refill its array while the step is being encoded. If
        # that happens during this copy, the step is never sent.
        own = self._handle, *(each.copy() for each in feeds)

        def work(thread: CallThread) -> list[Array]:
            return self._servers.run_once(self._link, self._section, thread, program, *own)

        return self._servers.call(self._link, work, deadline)


class _Section:
    """What the steps share: the variable and its section."""

    def __init__(self, section: str, *inputs: Tensor) -> None:
        handle = feed(tf.string)
        self._feeds = [handle, *inputs]
        self.variable = graph.resource(handle)
        self._section = section
        self._inputs = [self.variable, *inputs]

    def alone(self, body: Callable[[], Tensor]) -> FeedsAndFetches:
        return self._feeds, [graph.exclusive(self._section, self._inputs, lambda: [body()])]

    def reading(self, consistent: bool, read: Callable[[], Tensor]) -> FeedsAndFetches:
        # Row updates do not take the variable's own lock, so a plain read could see half of one.
        if not consistent:
            return self._feeds, [read()]
        return self._feeds, [graph.exclusive_value(self._section, self._inputs, read)]

    def writing(self, write: Callable[[Tensor], Tensor]) -> FeedsAndFetches:
        """`write` is given the step id."""
        step_id = feed(tf.int64)
        self._feeds.insert(0, step_id)
        self._inputs.append(step_id)
        return self.alone(lambda: graph.once(self._section, step_id, lambda: [write(step_id)]))

    def exchanging(
        self, dtype: np.dtype[Any], change: Callable[[Tensor], Tensor]
    ) -> FeedsAndFetches:
        """Fetches the old value. It is kept on the server, for a step that is sent again."""
        kept = graph.HashTable("old values")

        def write(step_id: Tensor) -> Tensor:
            old = raw.ReadVariableOp(resource=self.variable, dtype=dtype)
            with after(kept.put(graph.unpack(step_id, 2)[0], raw.SerializeTensor(tensor=old))):
                return change(old)

        (step_id, *_), (written,) = self.writing(write)
        with after(written):
            old = kept.get(graph.unpack(step_id, 2)[0])
            return self._feeds, [raw.ParseTensor(serialized=old, out_type=dtype)]


def _destroy(section: str) -> FeedsAndFetches:
    step = _Section(section)
    return step.alone(lambda: raw.DestroyResourceOp(resource=step.variable))


def _read(dtype: np.dtype[Any], section: str, consistent: bool) -> FeedsAndFetches:
    step = _Section(section)
    return step.reading(consistent, lambda: raw.ReadVariableOp(resource=step.variable, dtype=dtype))


def _gather(dtype: np.dtype[Any], section: str, consistent: bool) -> FeedsAndFetches:
    rows = feed(tf.int64)
    step = _Section(section, rows)
    return step.reading(
        consistent, lambda: raw.ResourceGather(resource=step.variable, indices=rows, dtype=dtype)
    )


def _update(dtype: np.dtype[Any], section: str, kind: str) -> FeedsAndFetches:
    value = feed(dtype)
    step = _Section(section, value)

    def write(_: Tensor) -> Tensor:
        # Alone, an assignment would bring a deleted variable back. Asking for its shape fails.
        with after(*[raw.VariableShape(input=step.variable)] if kind == "assign" else []):
            return DENSE_UPDATES[kind](resource=step.variable, value=value)

    return step.writing(write)


def _update_rows(dtype: np.dtype[Any], section: str, kind: str) -> FeedsAndFetches:
    rows, values = feed(tf.int64), feed(dtype)
    step = _Section(section, rows, values)
    return step.writing(
        lambda _: ROW_UPDATES[kind](resource=step.variable, indices=rows, updates=values)
    )


def _fetch_add(dtype: np.dtype[Any], section: str) -> FeedsAndFetches:
    value = feed(dtype)
    step = _Section(section, value)
    return step.exchanging(
        dtype, lambda _: raw.AssignAddVariableOp(resource=step.variable, value=value)
    )


def _compare_and_swap(dtype: np.dtype[Any], section: str) -> FeedsAndFetches:
    expected, new = feed(dtype), feed(dtype)
    step = _Section(section, expected, new)

    def swap(old: Tensor) -> Tensor:
        return graph.when(
            tf.reshape(raw.Equal(x=old, y=expected), []),
            lambda: [raw.AssignVariableOp(resource=step.variable, value=new)],
        )

    return step.exchanging(dtype, swap)
