"""A variable that is large, or that lies on several servers. split_steps has the protocol."""

import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from tfcluster.errors import ClusterTimeout
from tfcluster.sync import recycling, split_steps, transport
from tfcluster.sync.cells import Cell, Document
from tfcluster.sync.failures import StepFailed
from tfcluster.sync.layout import Block, Layout
from tfcluster.sync.lines import Line, key_of
from tfcluster.sync.link import Array, Link, Program, ints, strings
from tfcluster.sync.servers import Deadline, Servers
from tfcluster.sync.split_steps import OPEN, SHUT
from tfcluster.sync.store import ASSIGN_COPY, DENSE_UPDATES
from tfcluster.sync.transport import BULK_BYTES, Cargo, Transport
from tfcluster.sync.turns import Turns
from tfcluster.sync.windows.leases import Geometry, Windows, lease_behind

_SWEEP_PERIOD = 1.0
_ROW_SLOTS = 3
_LANES = 2


class SplitStore:
    def __init__(
        self, servers: Servers, layout: Layout, mover: Transport, windows: Windows
    ) -> None:
        self._windows, self._geometry = windows, Geometry(layout)
        self._turns = Turns(servers, layout)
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
        self.gate = key_of("gate", layout.id)
        self._stages = Cell(servers, key_of("stages", layout.id))
        self._spare_stages: list[str] = []
        self._next_sweep = 0.0

    def read(self, consistent: bool) -> Array:
        deadline = self._servers.deadline()
        if self.layout.nbytes > BULK_BYTES:
            shared = self._read_through_window(consistent, deadline)
            return self._read_over_grpc(consistent, deadline) if shared is None else shared
        out = np.empty(self.layout.matrix, self.layout.dtype)
        program = (split_steps.read, *self._traits, consistent)
        values = self._observe(program, list(map(strings, self._blocks)), consistent, deadline)
        for block, value in zip(self.layout.blocks, values, strict=True):
            out[block.where] = value
        return out

    def _read_through_window(self, consistent: bool, deadline: Deadline) -> Array | None:
        if not (lease := self._windows.lease(self._geometry, deadline.left)):
            return None
        with lease:
            feeds = [strings(a + b) for a, b in zip(self._blocks, lease.views, strict=True)]
            program = (split_steps.read_into_views, *self._traits, consistent)
            self._observe(program, feeds, consistent, deadline, on_repeat=lease.close)
            return lease.take_array(self._servers.lines)

    def _read_over_grpc(self, consistent: bool, deadline: Deadline) -> Array:
        out = recycling.empty(self.layout.matrix, self.layout.dtype)

        def drop(stage: str, line: Line, link: Link, part: list[Block]) -> None:
            transport.destroy(line, link, _slots(stage, self._count))

        if not consistent:
            self._move(self._mover.get, out, deadline, None)
            return out
        with self._stage(deadline) as stage:
            handles = self._handles(stage, self._count)
            self._observe((split_steps.snapshot, *self._traits), handles, True, deadline)
            self._move(self._mover.get, out, deadline, stage)
            self._on_each(partial(drop, stage), deadline)
        return out

    def gather(self, rows: Array, consistent: bool) -> Array:
        picks = [_pick(rows, part) for part in self._parts]
        feeds = []
        for handles, part, picked in zip(self._blocks, self._parts, picks, strict=True):
            feeds += [strings(handles), _local_rows(rows, part, picked), ints(*map(len, picked))]
        program = (split_steps.gather, *self._traits, consistent)
        found = self._observe(program, feeds, consistent, self._servers.deadline())
        out = np.empty((len(rows), self.layout.matrix[1]), self.layout.dtype)
        for part, picked, flat in zip(self._parts, picks, found, strict=True):
            for block, at in zip(part, picked, strict=True):
                size = len(at) * len(block.columns)
                out[at, block.where[1]] = flat[:size].reshape(len(at), len(block.columns))
                flat = flat[size:]
        return out

    def update(self, kind: str, value: Array, donated: bool = False) -> None:
        deadline, bulky = self._servers.deadline(), self.layout.nbytes > BULK_BYTES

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

    def update_rows(self, kind: str, rows: Array, values: Array) -> None:
        deadline = self._servers.deadline()

        def put(stage: str, line: Line, link: Link, part: list[Block]) -> None:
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

            def mark(line: Line, link: Link, part: list[Block]) -> None:
                if views is None:
                    link.run(line, (split_steps.mark_due,), *marks)
                else:
                    slots = map(link.handle, _slots(stage, self._count))
                    handles = strings([*views[part[0].server], *slots])
                    link.run(line, (split_steps.stage_views, *self._traits[1:]), *marks, handles)

            upload(stage)
            self._on_each(mark, deadline)
            while other := self._commit(update, deadline):
                self._finish(other, deadline)

    def settle(self, gate: bytes, deadline: Deadline) -> bool:
        """Whether that text of the gate shows no update under way. If it does, this finishes it."""
        if update := _unfinished(gate):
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

        def work(line: Line) -> list[bytes]:
            keys = ints(line.key, self.gate, *_marks(stage))
            try:
                return span.run(line, (split_steps.commit, *self._traits, kind), keys, *feeds)
            except StepFailed:
                for link in self._links:
                    self._servers.lines.start(partial(link.sign_out, key=line.key))
                raise

        found = _unfinished(self._servers.call(span, work, deadline)[0])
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

        def look(line: Line) -> list[Array]:
            repeats = line.repeats
            found = span.run(line, program, gate, *feeds)
            if on_repeat and line.repeats != repeats:
                on_repeat()
            return found

        while True:
            before, later, *results = self._servers.call(span, look, deadline)
            unfinished = _unfinished(later[0])
            if not consistent or (before[0] == later[0] and not unfinished):
                return results
            self._finish(unfinished, deadline)

    def _on_each(self, work: Callable[[Line, Link, list[Block]], None], deadline: Deadline) -> None:
        def bound(link: Link, part: list[Block]) -> Callable[[Line], None]:
            return lambda line: work(line, link, part)

        pairs = zip(self._links, self._parts, strict=True)
        self._servers.call_each([(link, bound(link, part)) for link, part in pairs], deadline)

    def _move(
        self,
        move: Callable[[Line, Link, Cargo], None],
        matrix: Array,
        deadline: Deadline,
        stage: str | None,
    ) -> None:
        """Between `matrix` and a stage, or the blocks themselves.

        All servers go at once, and each in a few lanes, so that copying overlaps sending.
        """

        def lane(link: Link, todo: Iterator[Cargo], line: Line) -> None:
            for batch in todo:
                move(line, link, batch)

        calls: list[tuple[Link, Callable[[Line], None]]] = []
        for link, part in zip(self._links, self._parts, strict=True):
            names = _slots(stage, len(part)) if stage else [block.name for block in part]
            todo = transport.batches(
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
        try:
            if not known:
                owner: Document = {f"stage/{stage}": [self._servers.task, self._servers.attempt]}
                self._stages.update(lambda stages: stages | owner, deadline)
            yield stage
        except BaseException as error:
            self._servers.clean_up(deadline, partial(self._clear, stage), error)
            raise
        self._spare_stages.append(stage)

    def _sweep(self, deadline: Deadline) -> None:
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_PERIOD
            for entry, owner in self._stages.read(deadline).items():
                if self._servers.has_died(*owner):
                    self._clear(entry.removeprefix("stage/"), deadline)

    def _clear(self, stage: str, deadline: Deadline) -> None:
        """Drops a stage. An update on it is completed if it has begun, and otherwise never will."""
        home, (permit, due) = self._servers.home, _marks(stage)

        def unmark(link: Link, keys: Array, line: Line) -> None:
            link.run(line, (split_steps.unmark,), np.array(line.key, np.int64), keys)

        def drop(line: Line, link: Link, part: list[Block]) -> None:
            unmark(link, ints(permit, due), line)
            transport.destroy(line, link, _slots(stage, max(self._count, _ROW_SLOTS)))

        self._servers.call(home, partial(unmark, home, ints(permit)), deadline)
        self._finish(_unfinished(Cell(self._servers, self.gate).read_text(deadline)), deadline)
        self._on_each(drop, deadline)
        self._stages.update(
            lambda stages: {k: v for k, v in stages.items() if k != f"stage/{stage}"}, deadline
        )


def _slots(stage: str, count: int) -> list[str]:
    return [f"stage/{stage}/{index}" for index in range(count)]


def _marks(stage: str) -> tuple[int, int]:
    return key_of("permit", stage), key_of("due", stage)


def _unfinished(gate: bytes) -> bytes | None:
    return gate.removeprefix(OPEN) if gate.startswith(OPEN) else None


def _pick(rows: Array, part: Sequence[Block]) -> list[Array]:
    """For each block, the positions in `rows` of the rows that it holds."""
    return [np.flatnonzero((rows >= block.rows.start) & (rows < block.rows.stop)) for block in part]


def _local_rows(rows: Array, part: Sequence[Block], picked: Sequence[Array]) -> Array:
    pairs = zip(part, picked, strict=True)
    return np.concatenate([rows[at] - block.rows.start for block, at in pairs])
