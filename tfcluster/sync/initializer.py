"""Gives a variable its first value, exactly once.

A variable's entry is first a claim, and then its layout. A claimant writes blocks under names of
its own and publishes them with one swap, which fails if it has lost the claim. So whatever happens
to claimants, one value is published, and none after that.
"""

import secrets
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tfcluster.sync import layout as layouts
from tfcluster.sync import transport
from tfcluster.sync.bells import Bells
from tfcluster.sync.cells import Cell, Document
from tfcluster.sync.layout import Layout
from tfcluster.sync.lines import Line, key_of
from tfcluster.sync.link import Array
from tfcluster.sync.servers import Deadline, Servers
from tfcluster.sync.transport import Transport

HEARTBEAT = 1.0

Initial = tuple[Array | None, tuple[int, ...], np.dtype[Any]]
"""A value, or None for zeros, with its shape and dtype."""


class Initializer:
    def __init__(
        self, servers: Servers, bells: Bells, mover: Transport, name: str, entry: Cell
    ) -> None:
        self._servers, self._bells, self._mover = servers, bells, mover
        self._name, self._entry = name, entry
        self._id = secrets.token_hex(8)
        self._layout: Layout | None = None

    def run(self, replacing: Document | None, make: Callable[[], Initial]) -> Document:
        """Takes the claim if it is still `replacing`, and initializes. Returns the entry."""
        servers, stop = self._servers, threading.Event()
        claim = {"id": self._id, "task": servers.task, "attempt": servers.attempt, "beats": 0}

        def take(entry: Document) -> Document:
            free = "variable" not in entry and entry.get("claim") == replacing
            return entry | {"claim": claim} if free else entry

        deadline = servers.deadline()
        try:
            entry = self._entry.update(take, deadline, {})
            if not self._is_mine(entry):
                return entry
            servers.lines.start(partial(self._beat, stop))
            if replacing and "layout" in replacing:
                self._destroy(Layout.from_document(replacing["layout"]), deadline)
            initial = make()
            deadline = servers.deadline()
            return self._publish(*initial, deadline)
        except BaseException as error:
            servers.clean_up(deadline, self._withdraw, error)
            raise
        finally:
            stop.set()

    def _publish(
        self, value: Array | None, shape: tuple[int, ...], dtype: np.dtype[Any], deadline: Deadline
    ) -> Document:
        layout = self._layout = self._place(shape, dtype, deadline)
        document = layout.to_document()
        if layouts.is_split(layout.nbytes):
            # If this process dies now, its successor knows which blocks to free.
            self._amend(lambda claim: claim | {"layout": document}, deadline)
        matrix = None if value is None else value.reshape(layout.matrix)

        def write(server: int, line: Line) -> None:
            link = self._servers.links[server]
            blocks = layout.blocks_on(server)
            if matrix is not None:
                self._mover.put(line, link, [(block.name, matrix[block.where]) for block in blocks])
            for block in blocks if matrix is None else ():
                transport.put_zeros(line, link, block.name, block.shape, dtype)

        self._on_each(layout, write, deadline)
        waiters: set[str] = set()

        def publish(entry: Document) -> Document:
            waiters.update(entry.get("waiters", ()))
            return {"variable": self._name, "layout": document} if self._is_mine(entry) else entry

        entry = self._entry.update(publish, deadline)
        self._bells.ring(waiters)
        if entry.get("layout") != document:
            self._destroy(layout, deadline)
        return entry

    def _place(self, shape: tuple[int, ...], dtype: np.dtype[Any], deadline: Deadline) -> Layout:
        count = len(self._servers.links)
        everywhere = layouts.plan(self._id, shape, dtype, range(count))
        if count == 1 or layouts.is_split(everywhere.nbytes):
            return everywhere

        def reserve(loads: Document) -> Document:
            held = loads.get("bytes", [0] * count)
            emptiest = held.index(min(held))
            held[emptiest] += everywhere.nbytes
            return {"bytes": held, "server": emptiest, "for": self._id}

        server = Cell(self._servers, key_of("loads")).update(reserve, deadline)["server"]
        return layouts.plan(self._id, shape, dtype, [server])

    def _withdraw(self, deadline: Deadline) -> None:
        def leave(entry: Document) -> Document:
            return {k: v for k, v in entry.items() if k != "claim" or not self._is_mine(entry)}

        entry = self._entry.update(leave, deadline)
        self._bells.ring(entry.get("waiters", ()))
        if self._layout and entry.get("layout") != self._layout.to_document():
            self._destroy(self._layout, deadline)

    def _beat(self, stop: threading.Event, line: Line) -> None:
        while not stop.wait(HEARTBEAT):
            self._amend(
                lambda claim: claim | {"beats": claim["beats"] + 1}, self._servers.deadline()
            )

    def _amend(self, change: Callable[[Document], Document], deadline: Deadline) -> None:
        def amend(entry: Document) -> Document:
            return entry | {"claim": change(entry["claim"])} if self._is_mine(entry) else entry

        self._entry.update(amend, deadline)

    def _is_mine(self, entry: Document) -> bool:
        return bool(entry.get("claim", {}).get("id") == self._id)

    def _destroy(self, layout: Layout, deadline: Deadline) -> None:
        def destroy(server: int, line: Line) -> None:
            names = [block.name for block in layout.blocks_on(server)]
            transport.destroy(line, self._servers.links[server], names)

        self._on_each(layout, destroy, deadline)

    def _on_each(
        self, layout: Layout, work: Callable[[int, Line], None], deadline: Deadline
    ) -> None:
        calls = [(self._servers.links[i], partial(work, i)) for i in layout.servers]
        self._servers.call_each(calls, deadline)
