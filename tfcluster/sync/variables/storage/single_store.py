"""A variable that is one block on one server: each operation is one step."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfcluster.sync.operations.call_threads import CallThread
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.rpc import graph
from tfcluster.sync.rpc.graph import Tensor, after, feed, raw
from tfcluster.sync.rpc.link import Program, string, strings
from tfcluster.sync.rpc.servers import Servers
from tfcluster.sync.rpc.session import FeedsAndFetches
from tfcluster.sync.transport import block_io, recycling
from tfcluster.sync.transport.block_io import Transport
from tfcluster.sync.transport.copying import copy_all
from tfcluster.sync.transport.shared_memory.leases import Geometry, Lease, SharedMemory
from tfcluster.sync.values.arrays import Array
from tfcluster.sync.values.layout import Layout, is_sharded
from tfcluster.sync.variables.storage.store import ASSIGN_COPY, DENSE_UPDATES, ROW_UPDATES


class SingleStore:
    def __init__(
        self, servers: Servers, layout: Layout, transport: Transport, segments: SharedMemory
    ) -> None:
        (self._block,) = layout.blocks
        self.layout = layout
        self._servers, self._transport, self._segments = servers, transport, segments
        self._link = servers.links[self._block.server]
        self._handle = string(self._link.handle(self._block.name))
        self._is_small = not is_sharded(layout.nbytes)
        self._section = graph.BRIEF if self._is_small else graph.BULK

    def create(self, value: Array | None, deadline: Deadline) -> None:
        link, name, layout = self._link, self._block.name, self.layout

        def put(thread: CallThread) -> None:
            if value is None and not self._is_small:
                block_io.put_zeros(thread, link, name, layout.matrix, layout.dtype)
            else:
                matrix = np.zeros(layout.matrix, layout.dtype) if value is None else value
                block_io.put(self._transport, thread, link, [(name, matrix)])

        self._servers.call(link, put, deadline)

    def destroy(self, deadline: Deadline) -> None:
        self._run((_destroy, self._section), deadline)

    def read(self, consistent: bool, deadline: Deadline) -> Array:
        signature = self.layout.dtype, self._section, consistent
        if lease := self._lease(deadline):
            with lease:
                self._run((_read_into_view, *signature), deadline, self._views(lease))
                if (shared := lease.take_array(self._servers.threads)) is not None:
                    return shared
        return self._run((_read, *signature), deadline, fetched=self.layout.nbytes)[0]

    def gather(self, rows: Array, consistent: bool, deadline: Deadline) -> Array:
        return self._run((_gather, self.layout.dtype, self._section, consistent), deadline, rows)[0]

    def update(self, kind: str, value: Array, donated: bool, deadline: Deadline) -> None:
        self._update(kind, value, donated, deadline, reads=False)

    def add_and_read(self, value: Array, donated: bool, deadline: Deadline) -> Array:
        found = self._update("assign_add", value, donated, deadline, reads=True)
        return self.read(True, deadline) if found is None else found

    def update_rows(self, kind: str, rows: Array, values: Array, deadline: Deadline) -> None:
        self._write((_update_rows, self.layout.dtype, self._section, kind), deadline, rows, values)

    def fetch_add(self, value: Array, deadline: Deadline) -> Array:
        return self._write((_fetch_add, self.layout.dtype, self._section), deadline, value)[0]

    def compare_and_swap(self, old: Array, new: Array, deadline: Deadline) -> Array:
        """Returns the value that it found."""
        program = _compare_and_swap, self.layout.dtype, self._section
        return self._write(program, deadline, old, new)[0]

    @cached_property
    def _geometry(self) -> Geometry:
        return Geometry(self.layout)

    def _lease(self, deadline: Deadline, donated: Array | None = None) -> Lease | None:
        if self._is_small:
            return None
        return self._segments.lease(self._geometry, deadline.left, donated)

    def _views(self, lease: Lease) -> Array:
        readable, writable = lease.views[self._block.server]
        return strings(readable + writable)

    def _update(
        self, kind: str, value: Array, donated: bool, deadline: Deadline, reads: bool
    ) -> Array | None:
        signature = self.layout.dtype, self._section
        if lease := self._lease(deadline, value if donated else None):
            with lease:
                lease.fill(self._servers.threads, value)
                kind = ASSIGN_COPY if kind == "assign" else kind
                program = _update_from_view, *signature, kind, reads
                self._write(program, deadline, self._views(lease))
                return lease.take_array(self._servers.threads) if reads else None
        fetched = self._write((_update, *signature, kind, reads), deadline, value, donated=donated)
        return fetched[0] if reads else None

    def _run(
        self, program: Program, deadline: Deadline, *feeds: Array, fetched: int = 0
    ) -> list[Array]:
        """`fetched` is how many bytes will come back."""
        link, run = self._link, self._transport.run

        def work(thread: CallThread) -> list[Array]:
            return run(thread, link, program, self._handle, *feeds, nbytes=fetched)

        return self._servers.call(link, work, deadline)

    def _write(
        self, program: Program, deadline: Deadline, *feeds: Array, donated: bool = False
    ) -> list[Array]:
        # A caller that is interrupted may refill its array while the step is being sent. If that
        # happens during this copy, the step is never sent.
        own = self._handle, *(feeds if donated else map(self._copy, feeds))
        link, nbytes = self._link, block_io.total_bytes(feeds)

        def work(thread: CallThread) -> list[Array]:
            with self._servers.step_id(link, self._section, thread) as step_id:
                return self._transport.run(thread, link, program, step_id, *own, nbytes=nbytes)

        return self._servers.call(link, work, deadline)

    def _copy(self, array: Array) -> Array:
        if array.ndim != 2 or not is_sharded(array.nbytes):
            return array.copy()
        copy = recycling.empty(array.shape, array.dtype)  # aligned, or TensorFlow would copy again
        copy_all(self._servers.threads, [(copy, array)])
        return copy


class _Section:
    """What the steps share: the variable and its section."""

    def __init__(self, section: str, *inputs: Tensor) -> None:
        handle = feed(tf.string)
        self._feeds = [handle, *inputs]
        self.variable = graph.resource(handle)
        self._section = section

    def alone(self, body: Callable[[], Tensor]) -> FeedsAndFetches:
        return self._feeds, [graph.exclusive(self._section, self._inputs(), lambda: [body()])]

    def reading(self, consistent: bool, read: Callable[[], Tensor]) -> FeedsAndFetches:
        # Row updates do not take the variable's own lock, so a plain read could see half of one.
        if not consistent:
            return self._feeds, [read()]
        return self._feeds, [graph.exclusive_value(self._section, self._inputs(), read)]

    def writing(self, write: Callable[[Tensor], Tensor]) -> FeedsAndFetches:
        """`write` is given the step id."""
        return self.alone(self.once(write))

    def once(self, write: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
        """Adds the feed of the step id, and gives a body that writes unless this step has."""
        step_id = feed(tf.int64)
        self._feeds.insert(0, step_id)
        return lambda: graph.once(self._section, step_id, lambda: [write(step_id)])

    def value(self, dtype: np.dtype[Any]) -> Tensor:
        return raw.ReadVariableOp(resource=self.variable, dtype=dtype)

    def apply(self, kind: str, value: Tensor) -> Tensor:
        # Alone, an assignment would bring a deleted variable back. Asking for its shape fails.
        assigns = kind in ("assign", ASSIGN_COPY)
        with after(*[raw.VariableShape(input=self.variable)] if assigns else []):
            return DENSE_UPDATES[kind](resource=self.variable, value=value)

    def _inputs(self) -> list[Tensor]:
        # Through a relay the feeds come from another task. Waiting for a feed itself would not wait
        # for its transfer, and a writer that froze in the middle of that would hold the section.
        return [self.variable, raw.IdentityN(input=self._feeds)[0]]

    def exchanging(
        self, dtype: np.dtype[Any], change: Callable[[Tensor], Tensor]
    ) -> FeedsAndFetches:
        """Fetches the old value. It is kept on the server, for a step that is sent again."""
        kept = graph.HashTable("old values")

        def write(step_id: Tensor) -> Tensor:
            old = self.value(dtype)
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
    return step.reading(consistent, lambda: step.value(dtype))


def _read_into_view(dtype: np.dtype[Any], section: str, consistent: bool) -> FeedsAndFetches:
    views = feed(tf.string)
    step, (_, writable) = _Section(section, views), graph.resources(views, 2)

    def copy() -> Tensor:
        return graph.overwrite(writable, step.value(dtype))

    return step.alone(copy) if consistent else step.reading(False, copy)


def _gather(dtype: np.dtype[Any], section: str, consistent: bool) -> FeedsAndFetches:
    rows = feed(tf.int64)
    step = _Section(section, rows)
    return step.reading(
        consistent, lambda: raw.ResourceGather(resource=step.variable, indices=rows, dtype=dtype)
    )


def _update(dtype: np.dtype[Any], section: str, kind: str, reads: bool) -> FeedsAndFetches:
    value = feed(dtype)
    step = _Section(section, value)
    write = step.once(lambda _: step.apply(kind, value))

    def write_and_read() -> Tensor:
        with after(write()):
            return step.value(dtype)

    return step.reading(True, write_and_read) if reads else step.alone(write)


def _update_from_view(
    dtype: np.dtype[Any], section: str, kind: str, reads: bool
) -> FeedsAndFetches:
    """If it `reads`, the outcome takes the update's place in the segment."""
    views = feed(tf.string)
    step, (readable, writable) = _Section(section, views), graph.resources(views, 2)
    write = step.once(
        lambda _: step.apply(kind, raw.ReadVariableOp(resource=readable, dtype=dtype))
    )

    def write_and_read() -> Tensor:
        with after(write()):
            return graph.overwrite(writable, step.value(dtype))

    return step.alone(write_and_read if reads else write)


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
