"""The servers' side of a sharded variable, and the protocol that commits an update.

A variable has a commit record on the home server, from its creation to its deletion. No update
begins without one. A writer first copies its update to a stage, a set of temporary resource
variables on each server, and marks it as due there. One step then commits it everywhere:

1. It sets the commit record to "pending", with the update's description.
2. Each server that still has the update marked as due applies it to all its blocks at once.
3. It sets the record to "done", with the same description, which also serves as a version.

A step that dies halfway, or finds no memory for some block, leaves the record pending. Whoever
finds it so sends the same step again, and the update is completed. A reader's result counts if the
record was done and the same throughout. The steps also queue at a mutex, but only so that they
seldom have to try again.

A commit may also read, between 2 and 3. That result counts if this very step then closed the
record, since no other update begins while it is open. Another task leaves the read out.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tfcluster.sync.rpc import graph
from tfcluster.sync.rpc.graph import Tensor, after, feed, raw
from tfcluster.sync.rpc.session import FeedsAndFetches, device_of
from tfcluster.sync.transport import block_io
from tfcluster.sync.values.arrays import Dtypes
from tfcluster.sync.variables.storage.store import ASSIGN_COPY, DENSE_UPDATES, ROW_UPDATES

PENDING, DONE = b"pending", b"done"

COMMIT_RECORDS, MARKS = "commit records", "marks"
"""Tables. A mark says that an update may begin, is due on a server, or is applied to a block."""

ORDER_MUTEX = "order"
_COPIES_AT_ONCE = 4


class Delivery(Enum):
    """What a reading step does with one server's blocks."""

    FETCH = "fetches them"
    VIEWS = "copies them into a segment"
    STAGE = "puts them on a stage, which copies nothing until a block is next written"
    NONE = "leaves them to a later step"


def on(tasks: Sequence[str], index: int) -> Any:
    return tf.device(device_of(tasks[index]) if len(tasks) > 1 else "")


def mark_due() -> FeedsAndFetches:
    """Marks a stage as holding an update, and that update as one that may begin."""
    keys, marks = feed(tf.int64), feed(tf.string)
    return [keys, marks], [graph.HashTable(MARKS).put(keys, marks)]


def stage_arrays(dtypes: Dtypes) -> FeedsAndFetches:
    """Like `mark_due`, after filling the stage with what it is fed."""
    feeds, filled = block_io.put_blocks(dtypes)
    keys, marks = feed(tf.int64), feed(tf.string)
    with after(*filled):
        return [keys, marks, *feeds], [graph.HashTable(MARKS).put(keys, marks)]


def stage_views(count: int, dtype: np.dtype[Any]) -> FeedsAndFetches:
    """Like `mark_due`, after filling the stage with views of a segment. That copies nothing."""
    keys, marks, part = feed(tf.int64), feed(tf.string), feed(tf.string)
    with after(*alias(part, count, dtype)):
        return [keys, marks, part], [graph.HashTable(MARKS).put(keys, marks)]


def alias(part: Tensor, count: int, dtype: np.dtype[Any]) -> list[Tensor]:
    """Gives the second half of the variables in `part` the buffers of the first."""
    handles = graph.resources(part, 2 * count)
    return [
        raw.AssignVariableOp(resource=copy, value=raw.ReadVariableOp(resource=each, dtype=dtype))
        for each, copy in zip(handles[:count], handles[count:], strict=True)
    ]


def remove(table: str, section: str) -> FeedsAndFetches:
    keys, texts = feed(tf.int64), graph.HashTable(table)
    return [keys], [graph.exclusive(section, [keys], lambda: [texts.remove(keys)])]


def create_record() -> FeedsAndFetches:
    key = feed(tf.int64, [1])
    return [key], [graph.HashTable(COMMIT_RECORDS).put(key, tf.constant([DONE]))]


def commit(
    tasks: tuple[str, ...],
    count: int,
    dtype: np.dtype[Any],
    kind: str,
    deliveries: tuple[Delivery, ...] = (),
) -> FeedsAndFetches:
    """Fetches the record as it found it. If that is pending for another update, it did nothing.

    Then it fetches whether it closed the record, and what it delivered, if it was asked to read.
    """
    with on(tasks, 0):
        keys, words = feed(tf.int64), feed(tf.string)
        handles = [feed(tf.string) for _ in tasks]
        to_read = [feed(tf.string) for _ in deliveries]
        key, may_begin, due = graph.unpack(keys, 3)
        pending, done = graph.unpack(words, 2)
        records, marks = graph.HashTable(COMMIT_RECORDS), graph.HashTable(MARKS)
        seen = {}

        def begin() -> list[Tensor]:
            seen["record"] = records.get(key)
            free = tf.equal(tf.strings.substr(seen["record"], 0, len(DONE)), DONE)
            start = free & tf.equal(marks.get(may_begin), pending)
            seen["go"] = start | tf.equal(seen["record"], pending)
            return [
                graph.when(start, lambda: [records.put(key, pending), marks.remove(may_begin)]),
                seen["go"],
            ]

        with after(keys, words, *handles, *to_read):
            lock = graph.mutex(ORDER_MUTEX)
        with after(graph.exclusive(graph.BRIEF, [lock, pending], begin)):
            go = raw.Identity(input=seen["go"])

    applied = []
    for index, part in enumerate(handles):
        with on(tasks, index):
            applied.append(_apply(count, dtype, kind, [go, due, pending, part]))

    fetched = []
    for index, (delivery, part) in enumerate(zip(deliveries, to_read, strict=True)):
        with on(tasks, index), after(applied[index]):
            went, part = raw.IdentityN(input=[go, part])
            deliver = partial(_deliver, delivery, count, dtype, part)
            # Until the update has begun, its only copy is in the views.
            outputs = deliver() if delivery is Delivery.FETCH else [graph.when(went, deliver)]
            fetched += outputs if delivery is Delivery.FETCH else []
            with after(*outputs):
                applied[index] = tf.no_op()

    with on(tasks, 0):

        def finish() -> list[Tensor]:
            seen["mine"] = go & tf.equal(records.get(key), pending)
            return [graph.when(seen["mine"], lambda: [records.put(key, done)])]

        with after(graph.exclusive(graph.BRIEF, applied, finish)):
            released = raw.ConsumeMutexLock(mutex_lock=lock)
        with after(released):
            outcome = raw.IdentityN(input=[seen["record"], seen["mine"]])
    return [keys, words, *handles, *to_read], [*outcome, *fetched]


def _apply(count: int, dtype: np.dtype[Any], kind: str, inputs: list[Tensor]) -> Tensor:
    # Nothing below may use another task's tensor directly: its transfer could be cancelled.
    go, due, pending, part = raw.IdentityN(input=inputs)
    handles = graph.resources(part, count + (count if kind in DENSE_UPDATES else 3))
    blocks, stage = handles[:count], handles[count:]
    marks = graph.HashTable(MARKS)

    def write_dense(index: int) -> Tensor:
        value = raw.ReadVariableOp(resource=stage[index], dtype=dtype)
        return DENSE_UPDATES[kind](resource=blocks[index], value=value)

    def write_once(write: Callable[[int], Tensor], index: int, key: Tensor) -> Tensor:
        """If another block finds no memory, the next try must not add to this one again."""

        def write_and_mark() -> list[Tensor]:
            with after(write(index)):
                return [marks.put(key, pending)]

        return graph.when(raw.NotEqual(x=marks.get(key), y=pending), write_and_mark)

    def write_all() -> list[Tensor]:
        write = write_dense if kind in DENSE_UPDATES else _row_writer(blocks, stage, dtype, kind)
        keys = due + tf.constant(list(range(1, count + 1)), tf.int64)
        writes: list[Tensor] = []
        for index, key in enumerate(graph.unpack(keys, count)):
            # A few copies at a time, each in the memory that an earlier one has freed.
            waits = kind == ASSIGN_COPY and len(writes) >= _COPIES_AT_ONCE
            with after(*[writes[-_COPIES_AT_ONCE]] if waits else []):
                writes.append(write_once(write, index, key))
        with after(*writes):
            unmarked = [marks.remove(due), marks.remove(keys)]
            return [*unmarked, *(raw.DestroyResourceOp(resource=each) for each in stage)]

    def section() -> list[Tensor]:
        return [graph.when(go & tf.equal(marks.get(due), pending), write_all)]

    return graph.exclusive(graph.BULK, handles, section)


def _row_writer(
    blocks: list[Tensor], stage: list[Tensor], dtype: np.dtype[Any], kind: str
) -> Callable[[int], Tensor]:
    """The stage holds the shape of each block's share, then all rows, then all values."""
    shapes, rows, values = (
        raw.ReadVariableOp(resource=each, dtype=of)
        for each, of in zip(stage, (tf.int64, tf.int64, dtype), strict=True)
    )
    count = len(blocks)
    indices = _split(rows, shapes[:, 0], count)
    flats = _split(values, tf.reduce_prod(shapes, 1), count)
    shape_of = graph.unpack(shapes, count)

    def write(index: int) -> Tensor:
        updates = raw.Reshape(tensor=flats[index], shape=shape_of[index])
        return ROW_UPDATES[kind](resource=blocks[index], indices=indices[index], updates=updates)

    return write


def _split(vector: Tensor, sizes: Tensor, count: int) -> list[Tensor]:
    return list(raw.SplitV(value=vector, size_splits=sizes, axis=0, num_split=count))


def _reading(
    tasks: tuple[str, ...],
    consistent: bool,
    dtypes: Sequence[Any],
    read: Callable[..., list[Tensor]],
) -> FeedsAndFetches:
    """Fetches the record before and after, then what `read` makes of each server's feeds.

    `read` is given the server's number first.
    """
    with on(tasks, 0):
        key = feed(tf.int64)
        parts = [[feed(dtype) for dtype in dtypes] for _ in tasks]
        feeds = [key, *(each for part in parts for each in part)]
        records = graph.HashTable(COMMIT_RECORDS)
        with after(*feeds):
            lock = graph.mutex(ORDER_MUTEX) if consistent else tf.no_op()
        with after(lock):
            before = records.get(key)
    results, finished = [], []
    for index, part in enumerate(parts):
        with on(tasks, index):
            with after(before):
                local = raw.IdentityN(input=part)
            outputs = read(index, *local)
            results += outputs
            with after(*outputs):
                finished.append(tf.no_op())
    with on(tasks, 0):
        with after(*finished):
            later = records.get(key)
        with after(later):
            released = raw.ConsumeMutexLock(mutex_lock=lock) if consistent else tf.no_op()
    return feeds, [before, later, *results, released]


def read(
    tasks: tuple[str, ...],
    count: int,
    dtype: np.dtype[Any],
    consistent: bool,
    deliveries: tuple[Delivery, ...],
) -> FeedsAndFetches:
    def deliver(index: int, part: Tensor) -> list[Tensor]:
        return _deliver(deliveries[index], count, dtype, part)

    return _reading(tasks, consistent, [tf.string], deliver)


def _deliver(delivery: Delivery, count: int, dtype: np.dtype[Any], part: Tensor) -> list[Tensor]:
    """`part` has the handles of the blocks, and then those of the views or the stage, if any."""
    if delivery is Delivery.NONE:
        return []
    if delivery is Delivery.STAGE:
        return alias(part, count, dtype)
    handles = graph.resources(part, count if delivery is Delivery.FETCH else 2 * count)
    values = [raw.ReadVariableOp(resource=each, dtype=dtype) for each in handles[:count]]
    if delivery is Delivery.FETCH:
        return values
    return list(map(graph.overwrite, handles[count:], values))


def gather(
    tasks: tuple[str, ...], count: int, dtype: np.dtype[Any], consistent: bool
) -> FeedsAndFetches:
    """Fetches one flat vector for each server."""

    def rows_of(_: int, part: Tensor, rows: Tensor, sizes: Tensor) -> list[Tensor]:
        pairs = zip(graph.resources(part, count), _split(rows, sizes, count), strict=True)
        found = [raw.ResourceGather(resource=b, indices=i, dtype=dtype) for b, i in pairs]
        return [tf.concat([tf.reshape(each, [-1]) for each in found], 0)]

    return _reading(tasks, consistent, [tf.string, tf.int64, tf.int64], rows_of)
