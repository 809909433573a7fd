"""A variable that is large, or that lies on several servers. `sharded_steps` has the protocol."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tfcluster.sync.operations.call_threads import CallThread
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.rpc.link import ServerLink, ints, strings
from tfcluster.sync.rpc.servers import Servers
from tfcluster.sync.transport import block_io, recycling
from tfcluster.sync.transport.block_io import BULK_BYTES, Transport
from tfcluster.sync.transport.shared_memory.leases import Geometry, SharedMemory, lease_behind
from tfcluster.sync.values.arrays import Array
from tfcluster.sync.values.layout import Block, Layout
from tfcluster.sync.variables import capacity
from tfcluster.sync.variables.storage import sharded_steps
from tfcluster.sync.variables.storage.commits import ROW_SLOTS, Commits
from tfcluster.sync.variables.storage.shards import Shards, slots_of
from tfcluster.sync.variables.storage.staging import StagingSemaphore
from tfcluster.sync.variables.storage.store import ASSIGN_COPY


class ShardedStore:
    def __init__(
        self, servers: Servers, layout: Layout, transport: Transport, segments: SharedMemory
    ) -> None:
        self._segments, self._geometry = segments, Geometry(layout)
        self._semaphore = StagingSemaphore(servers, layout)
        self.layout = layout
        self._servers = servers
        self._transport = transport
        self._shards = Shards(servers, layout)
        self.commits = Commits(servers, self._shards)
        self._has_room = False

    def create(self, value: Array | None, deadline: Deadline) -> None:
        def zeros(thread: CallThread, link: ServerLink, part: list[Block]) -> None:
            for block in part:
                block_io.put_zeros(thread, link, block.name, block.shape, self.layout.dtype)

        if value is None:
            self._shards.on_each(zeros, deadline)
        else:
            self._shards.move(self._transport.put, value, deadline, None)
        self.commits.create(deadline)

    def destroy(self, deadline: Deadline) -> None:
        def destroy(thread: CallThread, link: ServerLink, part: list[Block]) -> None:
            block_io.destroy(thread, link, [block.name for block in part])

        # The stages go first, since an assignment from one would bring the blocks back.
        self.commits.destroy(deadline)
        self._shards.on_each(destroy, deadline)

    def read(self, consistent: bool, deadline: Deadline) -> Array:
        if self.layout.nbytes > BULK_BYTES:
            shared = self._read_through_segment(consistent, deadline)
            return self._read_over_grpc(consistent, deadline) if shared is None else shared
        out = np.empty(self.layout.matrix, self.layout.dtype)
        program = (sharded_steps.read, *self._shards.signature, consistent)
        feeds = [strings(handles) for handles in self._shards.blocks]
        values = self.commits.read_version(program, feeds, consistent, deadline)
        for block, value in zip(self.layout.blocks, values, strict=True):
            out[block.where] = value
        return out

    def _read_through_segment(self, consistent: bool, deadline: Deadline) -> Array | None:
        if not (lease := self._segments.lease(self._geometry, deadline.left)):
            return None
        with lease:
            feeds = [strings(a + b) for a, b in zip(self._shards.blocks, lease.views, strict=True)]
            program = (sharded_steps.read_into_views, *self._shards.signature, consistent)
            self.commits.read_version(program, feeds, consistent, deadline, on_repeat=lease.close)
            return lease.take_array(self._servers.threads)

    def _read_over_grpc(self, consistent: bool, deadline: Deadline) -> Array:
        out = recycling.empty(self.layout.matrix, self.layout.dtype)

        def drop(stage: str, thread: CallThread, link: ServerLink, part: list[Block]) -> None:
            block_io.destroy(thread, link, slots_of(stage, self._shards.count))

        if not consistent:
            self._shards.move(self._transport.get, out, deadline, None)
            return out
        with self.commits.stage(deadline) as stage:
            handles = self._shards.handles(stage, self._shards.count)
            program = (sharded_steps.snapshot, *self._shards.signature)
            self.commits.read_version(program, handles, True, deadline)
            self._shards.move(self._transport.get, out, deadline, stage)
            self._shards.on_each(partial(drop, stage), deadline)
        return out

    def gather(self, rows: Array, consistent: bool, deadline: Deadline) -> Array:
        parts = self._shards.parts
        picks = [_pick(rows, part) for part in parts]
        feeds = []
        for handles, part, picked in zip(self._shards.blocks, parts, picks, strict=True):
            feeds += [strings(handles), _local_rows(rows, part, picked), ints(*map(len, picked))]
        program = (sharded_steps.gather, *self._shards.signature, consistent)
        found = self.commits.read_version(program, feeds, consistent, deadline)
        out = np.empty((len(rows), self.layout.matrix[1]), self.layout.dtype)
        for part, picked, flat in zip(parts, picks, found, strict=True):
            for block, at in zip(part, picked, strict=True):
                size = len(at) * len(block.columns)
                out[at, block.where[1]] = flat[:size].reshape(len(at), len(block.columns))
                flat = flat[size:]
        return out

    def update(self, kind: str, value: Array, donated: bool, deadline: Deadline) -> None:
        bulky = self.layout.nbytes > BULK_BYTES
        if not self._has_room:
            capacity.require_room(self._servers, self.layout, deadline)
            self._has_room = True
        with self._semaphore.take(deadline):
            lease = filled = lease_behind(value, self._geometry) if donated else None
            if bulky and not lease:
                lease = self._segments.lease(self._geometry, deadline.left)
            if lease:
                with lease:
                    if not filled:
                        lease.fill(self._servers.threads, value)
                    kind = ASSIGN_COPY if kind == "assign" else kind
                    self.commits.write(kind, lambda _: None, deadline, lease.views)
            else:
                upload = partial(self._shards.move, self._transport.put, value, deadline)
                self.commits.write(kind, upload, deadline)

    def update_rows(self, kind: str, rows: Array, values: Array, deadline: Deadline) -> None:
        def put(stage: str, thread: CallThread, link: ServerLink, part: list[Block]) -> None:
            picked = _pick(rows, part)
            pieces = [values[at, block.where[1]] for block, at in zip(part, picked, strict=True)]
            slots = [
                np.array([piece.shape for piece in pieces], np.int64),
                _local_rows(rows, part, picked),
                np.concatenate([piece.ravel() for piece in pieces]),
            ]
            names = slots_of(stage, ROW_SLOTS)
            self._transport.put(thread, link, list(zip(names, slots, strict=True)))

        self.commits.write(
            kind, lambda stage: self._shards.on_each(partial(put, stage), deadline), deadline
        )


def _pick(rows: Array, part: Sequence[Block]) -> list[Array]:
    """For each block, the positions in `rows` of the rows that it holds."""
    return [np.flatnonzero((rows >= block.rows.start) & (rows < block.rows.stop)) for block in part]


def _local_rows(rows: Array, part: Sequence[Block], picked: Sequence[Array]) -> Array:
    pairs = zip(part, picked, strict=True)
    return np.concatenate([rows[at] - block.rows.start for block, at in pairs])
