"""A variable that is large, or that lies on several servers. split_steps has the protocol."""

import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np

from tfcluster.errors import ClusterTimeout, OutOfMemory
from tfcluster.sync.errors import ResourceMissing
from tfcluster.sync.operations.call_threads import CallThread, key_of
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.operations.operation import undoing
from tfcluster.sync.primitives.register import Document, Register, read_texts
from tfcluster.sync.rpc import graph
from tfcluster.sync.rpc.link import Program, ServerLink, ints, strings
from tfcluster.sync.rpc.servers import Servers
from tfcluster.sync.transport import block_io, recycling
from tfcluster.sync.transport.block_io import BULK_BYTES, Cargo, Transport
from tfcluster.sync.transport.shared_memory.leases import Geometry, SharedMemory, lease_behind
from tfcluster.sync.values.arrays import Array
from tfcluster.sync.values.layout import Block, Layout
from tfcluster.sync.variables import capacity
from tfcluster.sync.variables.storage import sharded_steps
from tfcluster.sync.variables.storage.sharded_steps import GATES, MARKS, OPEN, SHUT
from tfcluster.sync.variables.storage.staging import StagingSemaphore
from tfcluster.sync.variables.storage.store import ASSIGN_COPY, DENSE_UPDATES

_SWEEP_PERIOD = 1.0
_ROW_SLOTS = 3
_LANES = 2


class ShardedStore:
    def __init__(
        self, servers: Servers, layout: Layout, mover: Transport, windows: SharedMemory
    ) -> None:
        self._windows, self._geometry = windows, Geometry(layout)
        self._turns = StagingSemaphore(servers, layout)
        self.layout = layout
        self._servers = servers
        self._mover = mover
        self._links = servers.links
        self._parts = [layout.blocks_on(server) for server in layout.servers]
        self._count = layout.blocks_per_server
        self._traits = servers.span.tasks, self._count, layout.dtype
        self._blocks = [
            [link.handle(block.name) for block in part]
            for link, part in zip(self._links, self._parts, strict=True)
        ]
        self.gate = key_of(layout.id)
        self._stages = Register(servers, "stages", key_of(layout.id))
        self._spare_stages: list[str] = []
        self._next_sweep = 0.0
        self._has_room = False

    def create(self, value: Array | None, deadline: Deadline) -> None:
        def zeros(line: CallThread, link: ServerLink, part: list[Block]) -> None:
            for block in part:
                block_io.put_zeros(line, link, block.name, block.shape, self.layout.dtype)

        if value is None:
            self._on_each(zeros, deadline)
        else:
            self._move(self._mover.put, value, deadline, None)
        self._at_home((sharded_steps.create_gate,), ints(self.gate), deadline)

    def destroy(self, deadline: Deadline) -> None:
        def destroy(line: CallThread, link: ServerLink, part: list[Block]) -> None:
            block_io.destroy(line, link, [block.name for block in part])

        self._at_home((sharded_steps.remove, GATES, graph.BRIEF), ints(self.gate), deadline)
        # The stages go first, since an assignment from one would bring the blocks back.
        for stage in self._stages.read(deadline):
            self._clear(stage, deadline)
        self._on_each(destroy, deadline)

    def read(self, consistent: bool, deadline: Deadline) -> Array:
        if self.layout.nbytes > BULK_BYTES:
            shared = self._read_through_window(consistent, deadline)
            return self._read_over_grpc(consistent, deadline) if shared is None else shared
        out = np.empty(self.layout.matrix, self.layout.dtype)
        program = (sharded_steps.read, *self._traits, consistent)
        values = self._observe(program, list(map(strings, self._blocks)), consistent, deadline)
        for block, value in zip(self.layout.blocks, values, strict=True):
            out[block.where] = value
        return out

    def _read_through_window(self, consistent: bool, deadline: Deadline) -> Array | None:
        if not (lease := self._windows.lease(self._geometry, deadline.left)):
            return None
        with lease:
            feeds = [strings(a + b) for a, b in zip(self._blocks, lease.views, strict=True)]
            program = (sharded_steps.read_into_views, *self._traits, consistent)
            self._observe(program, feeds, consistent, deadline, on_repeat=lease.close)
            return lease.take_array(self._servers.lines)

    def _read_over_grpc(self, consistent: bool, deadline: Deadline) -> Array:
        out = recycling.empty(self.layout.matrix, self.layout.dtype)

        def drop(stage: str, line: CallThread, link: ServerLink, part: list[Block]) -> None:
            block_io.destroy(line, link, _slots(stage, self._count))

        if not consistent:
            self._move(self._mover.get, out, deadline, None)
            return out
        with self._stage(deadline) as stage:
            handles = self._handles(stage, self._count)
            self._observe((sharded_steps.snapshot, *self._traits), handles, True, deadline)
            self._move(self._mover.get, out, deadline, stage)
            self._on_each(partial(drop, stage), deadline)
        return out

    def gather(self, rows: Array, consistent: bool, deadline: Deadline) -> Array:
        picks = [_pick(rows, part) for part in self._parts]
        feeds = []
        for handles, part, picked in zip(self._blocks, self._parts, picks, strict=True):
            feeds += [strings(handles), _local_rows(rows, part, picked), ints(*map(len, picked))]
        program = (sharded_steps.gather, *self._traits, consistent)
        found = self._observe(program, feeds, consistent, deadline)
        out = np.empty((len(rows), self.layout.matrix[1]), self.layout.dtype)
        for part, picked, flat in zip(self._parts, picks, found, strict=True):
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
        with self._turns.take(deadline):
            filled = lease_behind(value, self._geometry) if donated else None
            lease = filled or (
                self._windows.lease(self._geometry, deadline.left) if bulky else None
            )
            if lease:
                with lease:
                    if not filled:
                        lease.fill(self._servers.lines, value)
                    kind = ASSIGN_COPY if kind == "assign" else kind
                    self._write(kind, lambda _: None, deadline, lease.views)
            else:
                self._write(kind, partial(self._move, self._mover.put, value, deadline), deadline)

    def update_rows(self, kind: str, rows: Array, values: Array, deadline: Deadline) -> None:
        def put(stage: str, line: CallThread, link: ServerLink, part: list[Block]) -> None:
            picked = _pick(rows, part)
            pieces = [values[at, block.where[1]] for block, at in zip(part, picked, strict=True)]
            slots = [
                np.array([piece.shape for piece in pieces], np.int64),
                _local_rows(rows, part, picked),
                np.concatenate([piece.ravel() for piece in pieces]),
            ]
            self._mover.put(line, link, list(zip(_slots(stage, _ROW_SLOTS), slots, strict=True)))

        self._write(kind, lambda stage: self._on_each(partial(put, stage), deadline), deadline)

    def _write(
        self,
        kind: str,
        upload: Callable[[str], None],
        deadline: Deadline,
        views: list[list[bytes]] | None = None,
    ) -> None:
        with self._stage(deadline) as stage:
            update = json.dumps([stage, kind, secrets.token_hex(8)]).encode()
            marks = ints(*_marks(stage)), strings([OPEN + update] * 2)

            def mark(line: CallThread, link: ServerLink, part: list[Block]) -> None:
                if views is None:
                    link.run(line, (sharded_steps.mark_due,), *marks)
                else:
                    slots = map(link.handle, _slots(stage, self._count))
                    handles = strings([*views[part[0].server], *slots])
                    link.run(line, (sharded_steps.stage_views, *self._traits[1:]), *marks, handles)

            upload(stage)
            self._on_each(mark, deadline)
            while other := self._commit(update, deadline):
                self._finish(other, deadline)

    def settle(self, gate: bytes, deadline: Deadline) -> bool:
        """Whether that text of the gate shows no update under way. If it does, this finishes it."""
        if update := _unfinished(gate):
            with suppress(ResourceMissing):  # the variable was deleted meanwhile
                self._finish(update, deadline)
        return not update

    def _commit(self, update: bytes, deadline: Deadline) -> bytes | None:
        """Returns another update if that one must be finished first."""
        stage, kind, _ = json.loads(update)
        span = self._servers.span
        feeds = [
            strings([OPEN + update, SHUT + update]),
            *self._handles(stage, self._count if kind in DENSE_UPDATES else _ROW_SLOTS),
        ]

        program, keys = (sharded_steps.commit, *self._traits, kind), ints(self.gate, *_marks(stage))
        (gate,) = self._servers.call(
            span, lambda line: span.run(line, program, keys, *feeds), deadline
        )
        found = _unfinished(_present(gate))
        return None if found == update else found

    def _finish(self, update: bytes | None, deadline: Deadline) -> None:
        """Completes the update that holds the gate open, whose writer may have died."""
        if deadline.left <= 0:
            raise ClusterTimeout(
                f"A variable on {', '.join(self._servers.span.tasks)} was busy with the updates of "
                f"other tasks for {deadline.waited:.1f} s. Raise the `sync` timeout."
            )
        if update:
            self._commit(update, deadline)

    def _observe(
        self,
        program: Program,
        feeds: list[Array],
        consistent: bool,
        deadline: Deadline,
        on_repeat: Callable[[], None] | None = None,
    ) -> list[Array]:
        span, gate = self._servers.span, ints(self.gate)

        def look(line: CallThread) -> list[Array]:
            repeats = line.repeats
            found = span.run(line, program, gate, *feeds)
            if on_repeat and line.repeats != repeats:
                on_repeat()
            return found

        while True:
            before, later, *results = self._servers.call(span, look, deadline)
            unfinished = _unfinished(_present(later[0]))
            if not consistent or (before[0] == later[0] and not unfinished):
                return results
            self._finish(unfinished, deadline)

    def _at_home(self, program: Program, keys: Array, deadline: Deadline) -> list[Array]:
        home = self._servers.home
        return self._servers.call(home, lambda line: home.run(line, program, keys), deadline)

    def _on_each(
        self, work: Callable[[CallThread, ServerLink, list[Block]], None], deadline: Deadline
    ) -> None:
        def bound(link: ServerLink, part: list[Block]) -> Callable[[CallThread], None]:
            return lambda line: work(line, link, part)

        pairs = zip(self._links, self._parts, strict=True)
        self._servers.call_each([(link, bound(link, part)) for link, part in pairs], deadline)

    def _move(
        self,
        move: Callable[[CallThread, ServerLink, Cargo], None],
        matrix: Array,
        deadline: Deadline,
        stage: str | None,
    ) -> None:
        """Between `matrix` and a stage, or the blocks themselves.

        All servers go at once, and each in a few lanes, so that copying overlaps sending.
        """

        def lane(link: ServerLink, todo: Iterator[Cargo], line: CallThread) -> None:
            for batch in todo:
                move(line, link, batch)

        calls: list[tuple[ServerLink, Callable[[CallThread], None]]] = []
        for link, part in zip(self._links, self._parts, strict=True):
            names = _slots(stage, len(part)) if stage else [block.name for block in part]
            todo = block_io.batches(
                [(n, matrix[b.where]) for n, b in zip(names, part, strict=True)]
            )
            calls += [(link, partial(lane, link, iter(todo)))] * min(_LANES, len(todo))
        self._servers.call_each(calls, deadline)

    def _handles(self, stage: str, slots: int) -> list[Array]:
        """For each server, the handles of its blocks and then of its stage."""
        return [
            strings([*blocks, *map(link.handle, _slots(stage, slots))])
            for link, blocks in zip(self._links, self._blocks, strict=True)
        ]

    @contextmanager
    def _stage(self, deadline: Deadline) -> Iterator[str]:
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
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_PERIOD
            for stage, owner in self._stages.read(deadline).items():
                if self._servers.has_died(owner):
                    self._clear(stage, deadline)

    def _clear(self, stage: str, deadline: Deadline) -> None:
        """Drops a stage. An update on it is completed if it has begun, and otherwise never will."""
        permit, due = _marks(stage)

        def drop(line: CallThread, link: ServerLink, part: list[Block]) -> None:
            marks = ints(permit, *range(due, due + self._count + 1))
            link.run(line, (sharded_steps.remove, MARKS, graph.BULK), marks)
            block_io.destroy(line, link, _slots(stage, max(self._count, _ROW_SLOTS)))

        self._at_home((sharded_steps.remove, MARKS, graph.BRIEF), ints(permit), deadline)
        ((gate,),) = self._at_home((read_texts, GATES), ints(self.gate), deadline)
        if stage.encode() in gate and (update := _unfinished(gate)):
            try:
                self._commit(update, deadline)
            except ResourceMissing:  # the variable was deleted meanwhile
                pass
            except OutOfMemory:  # the open gate makes every later use try again, from this stage
                return
        self._on_each(drop, deadline)
        self._stages.update(
            lambda stages: {k: v for k, v in stages.items() if k != stage}, deadline
        )


def _slots(stage: str, count: int) -> list[str]:
    return [f"stage/{stage}/{index}" for index in range(count)]


def _marks(stage: str) -> tuple[int, int]:
    return key_of("permit", stage), key_of("due", stage)


def _present(gate: bytes) -> bytes:
    if not gate:
        raise ResourceMissing("The variable has no gate.")
    return gate


def _unfinished(gate: bytes) -> bytes | None:
    return gate.removeprefix(OPEN) if gate.startswith(OPEN) else None


def _pick(rows: Array, part: Sequence[Block]) -> list[Array]:
    """For each block, the positions in `rows` of the rows that it holds."""
    return [np.flatnonzero((rows >= block.rows.start) & (rows < block.rows.stop)) for block in part]


def _local_rows(rows: Array, part: Sequence[Block], picked: Sequence[Array]) -> Array:
    pairs = zip(part, picked, strict=True)
    return np.concatenate([rows[at] - block.rows.start for block, at in pairs])
