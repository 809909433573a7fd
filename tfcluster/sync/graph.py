"""The pieces from which the steps that run on a server are built.

A step names nothing: it is fed the keys and the resource handles that it works on. One graph thus
serves any number of barriers, locks and variables, and leaves nothing behind for a name.

A step can be cancelled when its client dies. That stops feeds, transfers between tasks, loops,
queue operations and the wait for a mutex, but never a plain kernel whose inputs are there. So a
section that holds only plain kernels, and begins once its inputs have come, runs whole or not at
all.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tfcluster.sync.lines import random_key

raw = tf.raw_ops
Tensor = Any

CONTAINER = "tfcluster"
BUSY = "tfcluster: the section is busy"

# Work on large variables has a section of its own, so that barriers do not queue behind it.
BRIEF, BULK = "brief", "bulk"


def feed(dtype: Any, shape: Sequence[int | None] | None = None) -> Tensor:
    return raw.Placeholder(dtype=dtype, shape=shape)


def after(*earlier: Tensor) -> Any:
    return tf.control_dependencies(earlier)


def unpack(vector: Tensor, count: int) -> list[Tensor]:
    return list(raw.Unpack(value=vector, num=count))


def resource(serialized: Tensor) -> Tensor:
    return raw.ParseTensor(serialized=serialized, out_type=tf.resource)


def resources(serialized: Tensor, count: int) -> list[Tensor]:
    return [resource(item) for item in unpack(serialized, count)]


def overwrite(view: Tensor, block: Tensor) -> Tensor:
    """Copies a block into a view. This op writes in place even to memory that it does not own."""
    row = tf.constant([1, -1], tf.int64)
    target, source = (raw.Reshape(tensor=each, shape=row) for each in (view, block))
    return raw.InplaceUpdate(x=target, i=tf.constant([0]), v=source).op


def when(condition: Tensor, body: Callable[[], Iterable[Tensor]]) -> Tensor:
    """Runs `body` if `condition` holds. The result is ready after that, in either case."""
    skipped, taken = raw.Switch(data=condition, pred=condition)
    taken = raw.Identity(input=taken)
    with after(taken):
        effects = list(body())
    with after(*effects):
        finished = raw.Identity(input=taken)
    return raw.Merge(inputs=[skipped, finished]).output


def mutex(name: str) -> Tensor:
    return raw.MutexLock(mutex=raw.MutexV2(container=CONTAINER, shared_name=f"mutex/{name}"))


class Table:
    """A map from int64 keys on the server. A missing key reads as zero or the empty string."""

    def __init__(self, name: str, dtype: Any) -> None:
        self._dtype = dtype
        self._missing = tf.constant(b"" if dtype == tf.string else 0, dtype)
        self._handle = raw.MutableHashTableV2(
            key_dtype=tf.int64, value_dtype=dtype, container=CONTAINER, shared_name=f"table/{name}"
        )

    def get(self, keys: Tensor, missing: Tensor = None) -> Tensor:
        default = self._missing if missing is None else missing
        return raw.LookupTableFindV2(table_handle=self._handle, keys=keys, default_value=default)

    def put(self, keys: Tensor, values: Tensor) -> Tensor:
        return raw.LookupTableInsertV2(table_handle=self._handle, keys=keys, values=values)

    def remove(self, keys: Tensor) -> Tensor:
        return raw.LookupTableRemoveV2(table_handle=self._handle, keys=keys)

    def size(self) -> Tensor:
        return raw.LookupTableSizeV2(table_handle=self._handle)

    def export(self) -> tuple[Tensor, Tensor]:
        exported = raw.LookupTableExportV2(
            table_handle=self._handle, Tkeys=tf.int64, Tvalues=self._dtype
        )
        return exported.keys, exported.values


def texts() -> Table:
    return Table("texts", tf.string)


def numbers() -> Table:
    return Table("numbers", tf.int64)


def occupants(section: str) -> Table:
    return Table(f"occupants/{section}", tf.int64)


def exclusive(
    section: str,
    line: Tensor,
    inputs: Sequence[Tensor],
    body: Callable[[], Iterable[Tensor]],
) -> Tensor:
    """Runs `body` alone in a section of the server, once every one of `inputs` has come.

    The mutex alone is not enough: when a step that waits for it is cancelled, TensorFlow marks it
    free although another step holds it. So a step also signs in, and if it is not the only one
    there it does nothing and fails with BUSY, to be tried again. Its key is drawn on the server,
    since a step that is sent again can meet its own first try. `line` is for `sign_out`.
    """
    present, one = occupants(section), tf.constant(1, tf.int64)
    with after(line, *inputs):
        lock = mutex(section)
    with after(lock):
        # A server with op determinism refuses an op that has no seed. No two graphs may share one.
        visit = raw.RandomUniformInt(
            shape=raw.Shape(input=line), minval=one, maxval=tf.int64.max, seed=random_key()
        )
    signed_in = present.put(visit, line)
    with after(signed_in):
        alone = raw.Equal(x=present.size(), y=one)
    with after(when(alone, body)):
        signed_out = present.remove(visit)
    with after(signed_out):
        released = raw.ConsumeMutexLock(mutex_lock=lock)
    message = tf.constant(BUSY)
    with after(released):
        return raw.Assert(condition=alone, data=[message])


def sign_out(section: str, line: Tensor) -> Tensor:
    """Frees a section in which a step of `line` was left by a kernel's error."""
    present = occupants(section)
    visits, lines = present.export()
    return present.remove(tf.gather_nd(visits, tf.where(tf.equal(lines, line))))


def once(
    receipts: Table, key: Tensor, ticket: Tensor, body: Callable[[], Iterable[Tensor]]
) -> Tensor:
    """Runs `body` unless a step with this ticket or a later one has. For use in a section."""
    fresh = raw.Greater(x=ticket, y=receipts.get(key))
    return when(fresh, lambda: [receipts.put(key, ticket), *body()])
