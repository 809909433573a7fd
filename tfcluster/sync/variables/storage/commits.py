"""The client's side of the commit protocol that `sharded_steps` describes."""

import json
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from tfcluster.errors import ClusterTimeout, OutOfMemory
from tfcluster.sync.errors import ResourceMissing
from tfcluster.sync.operations.call_threads import CallThread, key_of
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.operations.operation import undoing
from tfcluster.sync.primitives.register import Document, Register, read_texts
from tfcluster.sync.rpc import graph
from tfcluster.sync.rpc.link import Program, ServerLink, ints, strings
from tfcluster.sync.rpc.servers import Servers
from tfcluster.sync.transport import block_io
from tfcluster.sync.transport.shared_memory.leases import ViewHandles
from tfcluster.sync.values.arrays import Array
from tfcluster.sync.values.layout import Block
from tfcluster.sync.variables.storage import sharded_steps
from tfcluster.sync.variables.storage.sharded_steps import (
    COMMIT_RECORDS,
    DONE,
    MARKS,
    PENDING,
    Delivery,
)
from tfcluster.sync.variables.storage.shards import Pieces, Shards, slots_of
from tfcluster.sync.variables.storage.store import DENSE_UPDATES

ROW_SLOTS = 3
"""The stage of a row update holds shapes, rows and values."""

_SWEEP_PERIOD = 1.0


class Reading(NamedTuple):
    """For each server, what a step is to do with its blocks, and the handles for that."""

    deliveries: tuple[Delivery, ...]
    handles: list[Array]


class Commits:
    """The commit record and the stages of one variable."""

    def __init__(self, servers: Servers, shards: Shards) -> None:
        self._servers, self._shards = servers, shards
        self.key = key_of(shards.layout.id)
        """Of the commit record."""
        self._stages = Register(servers, "stages", self.key)  # the owner of each
        self._spare_stages: list[str] = []
        self._next_sweep = 0.0

    def create(self, deadline: Deadline) -> None:
        self._at_home((sharded_steps.create_record,), ints(self.key), deadline)

    def destroy(self, deadline: Deadline) -> None:
        """Removes the commit record, so that no update can begin, and then every stage."""
        self._at_home((sharded_steps.remove, COMMIT_RECORDS, graph.BRIEF), ints(self.key), deadline)
        for stage in self._stages.read(deadline):
            self._clear(stage, deadline)

    def write(
        self,
        kind: str,
        pieces: Pieces,
        views: Mapping[int, ViewHandles],
        deadline: Deadline,
        reading: Reading | None = None,
    ) -> list[Array] | None:
        """Commits an update, which each server gets as `pieces` or finds in its `views`.

        With `reading` the commit also reads. It returns what that fetched, or None if the result
        does not count, as when another task completed the update.
        """
        shards = self._shards
        ahead = {
            at: each for at, each in pieces.items() if len(each) > block_io.blocks_a_step(each)
        }
        with self.stage(deadline) as stage:
            update = json.dumps([stage, kind, secrets.token_hex(8)]).encode()
            marks = ints(*_marks(stage)), strings([PENDING + update] * 2)

            def mark(thread: CallThread, link: ServerLink, part: list[Block]) -> None:
                server = part[0].server
                if server in ahead:
                    link.run(thread, (sharded_steps.mark_due,), *marks)
                elif server in views:
                    slots = map(link.handle, slots_of(stage, shards.count))
                    handles = strings([*views[server].readable, *slots])
                    program = sharded_steps.stage_views, *shards.signature[1:]
                    link.run(thread, program, *marks, handles)
                else:
                    arrays = pieces[server]
                    handles = strings([*map(link.handle, slots_of(stage, len(arrays)))])
                    fill = sharded_steps.stage_arrays, block_io.dtypes_of(arrays)
                    nbytes = block_io.total_bytes(arrays)
                    shards.transport.run(
                        thread, link, fill, *marks, handles, *arrays, nbytes=nbytes
                    )

            shards.move(block_io.put, ahead, deadline, stage)
            shards.on_each(mark, deadline)
            while True:
                other, fetched = self._commit(update, deadline, reading)
                if not other:
                    break
                self._finish(other, deadline)
        return fetched

    def complete(self, record: bytes, deadline: Deadline) -> bool:
        """Completes the update that this commit record shows as pending. True if there is none."""
        if update := _unfinished(record):
            with suppress(ResourceMissing):  # the variable was deleted meanwhile
                self._finish(update, deadline)
        return not update

    def _commit(
        self, update: bytes, deadline: Deadline, reading: Reading | None = None
    ) -> tuple[bytes | None, list[Array] | None]:
        """Returns another update if that one must be finished first, and a read that counts."""
        stage, kind, _ = json.loads(update)
        slots = self._shards.count if kind in DENSE_UPDATES else ROW_SLOTS
        deliveries, to_read = reading or ((), [])
        feeds = strings([PENDING + update, DONE + update]), *self._shards.handles(stage, slots)
        program = sharded_steps.commit, *self._shards.signature, kind, deliveries
        keys = ints(self.key, *_marks(stage))
        record, closed, *fetched = self._servers.run(
            self._servers.spanning, program, deadline, keys, *feeds, *to_read
        )
        found = _unfinished(_present(record))
        return None if found == update else found, fetched if closed else None

    def _finish(self, update: bytes | None, deadline: Deadline) -> None:
        """Completes a pending update, whose writer may have died."""
        if deadline.left <= 0:
            where = ", ".join(self._servers.spanning.tasks)
            raise ClusterTimeout(
                f"A variable on {where} was busy with the updates of "
                f"other tasks for {deadline.waited:.1f} s. Raise the `sync` timeout."
            )
        if update:
            self._commit(update, deadline)

    def read_version(
        self, program: Program, feeds: list[Array], consistent: bool, deadline: Deadline
    ) -> list[Array]:
        """Runs a reading step, if `consistent` until no update has overlapped it."""
        spanning, key = self._servers.spanning, ints(self.key)
        while True:
            before, later, *results = self._servers.run(spanning, program, deadline, key, *feeds)
            unfinished = _unfinished(_present(later[0]))
            if not consistent or (before[0] == later[0] and not unfinished):
                return results
            self._finish(unfinished, deadline)

    @contextmanager
    def stage(self, deadline: Deadline) -> Iterator[str]:
        """Lends a stage. Its owner is on record, so that others can clear it if the owner dies."""
        self._sweep(deadline)
        try:
            stage, known = self._spare_stages.pop(), True
        except IndexError:
            stage, known = secrets.token_hex(8), False
        with undoing(partial(self._clear, stage)):
            if not known:
                owner: Document = {stage: list(self._servers.owner)}
                self._stages.update(lambda stages: stages | owner, deadline)
            yield stage
        self._spare_stages.append(stage)

    def _sweep(self, deadline: Deadline) -> None:
        """Now and then, clears the stages of dead owners."""
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_PERIOD
            for stage, owner in self._stages.read(deadline).items():
                if self._servers.has_died(owner):
                    self._clear(stage, deadline)

    def _clear(self, stage: str, deadline: Deadline) -> None:
        """Drops a stage. An update on it is completed if it has begun, and otherwise never will."""
        may_begin, due = _marks(stage)

        def drop(thread: CallThread, link: ServerLink, part: list[Block]) -> None:
            marks = ints(may_begin, *range(due, due + self._shards.count + 1))
            link.run(thread, (sharded_steps.remove, MARKS, graph.BULK), marks)
            block_io.destroy(thread, link, slots_of(stage, max(self._shards.count, ROW_SLOTS)))

        self._at_home((sharded_steps.remove, MARKS, graph.BRIEF), ints(may_begin), deadline)
        ((record,),) = self._at_home((read_texts, COMMIT_RECORDS), ints(self.key), deadline)
        if stage.encode() in record and (update := _unfinished(record)):
            try:
                self._commit(update, deadline)
            except ResourceMissing:  # the variable was deleted meanwhile
                pass
            except OutOfMemory:  # the record stays pending, so each later use retries this stage
                return
        self._shards.on_each(drop, deadline)
        self._stages.update(
            lambda stages: {k: v for k, v in stages.items() if k != stage}, deadline
        )

    def _at_home(self, program: Program, keys: Array, deadline: Deadline) -> list[Array]:
        return self._servers.run(self._servers.home, program, deadline, keys)


def _marks(stage: str) -> tuple[int, int]:
    return key_of("may begin", stage), key_of("due", stage)


def _present(record: bytes) -> bytes:
    if not record:
        raise ResourceMissing("The variable has no commit record.")
    return record


def _unfinished(record: bytes) -> bytes | None:
    return record.removeprefix(PENDING) if record.startswith(PENDING) else None
