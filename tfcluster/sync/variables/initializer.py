"""Gives a variable its first value, exactly once.

1. A task writes a claim into the variable's entry, and sends heartbeats while it makes the value.
   Another task may replace a claim whose owner has died or whose heartbeats have stopped.
2. It writes blocks under names of its own.
3. It replaces its claim by the layout in one swap, which fails if it has lost the claim.

So whatever happens to claimants, one value is published, and none after that.
"""

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tfcluster.errors import PeerLost
from tfcluster.sync.operations.call_threads import CallThread
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.operations.operation import undo_at_exit, undoing
from tfcluster.sync.primitives.register import Document
from tfcluster.sync.primitives.wake_up import WakeUpQueues
from tfcluster.sync.rpc.servers import Servers
from tfcluster.sync.values.arrays import Array
from tfcluster.sync.values.layout import Layout, is_sharded
from tfcluster.sync.variables import capacity, entries, placement
from tfcluster.sync.variables.storage.store import Store

HEARTBEAT_INTERVAL = 1.0

Initial = tuple[Array | None, tuple[int, ...], np.dtype[Any]]
"""A value, or None for zeros, with its shape and dtype."""


class Initializer:
    """`claim` begins an operation that lasts while the value is made, and `publish` is another."""

    def __init__(
        self, servers: Servers, wake_ups: WakeUpQueues, store: Callable[[Layout], Store], name: str
    ) -> None:
        self._servers, self._wake_ups, self._store = servers, wake_ups, store
        self._name, self._entry = name, entries.register_of(servers, name)
        self._id = secrets.token_hex(8)
        self._done = threading.Event()

    def claim(self, replacing: Document | None, deadline: Deadline) -> Document:
        """Takes the claim if it is still `replacing`. Returns the entry."""
        claim = {"id": self._id, "owner": list(self._servers.owner), "heartbeats": 0}

        def take(entry: Document) -> Document:
            free = not entry.keys() & {"variable", "deleted"} and entry.get("claim") == replacing
            return entry | {"claim": claim} if free else entry

        undo_at_exit(self._withdraw)
        entry = self._entry.update(take, deadline, {})
        if self.has_claim(entry):
            self._servers.threads.start(self._send_heartbeats)
            if replacing and "layout" in replacing:
                self._store(Layout.from_document(replacing["layout"])).destroy(deadline)
        return entry

    def has_claim(self, entry: Document) -> bool:
        return bool(entry.get("claim", {}).get("id") == self._id)

    def publish(self, initial: Initial, deadline: Deadline) -> Document:
        value, shape, dtype = initial
        (layout,) = placement.place(self._servers, [(shape, dtype)], deadline)
        capacity.require_room(self._servers, layout, deadline)
        if is_sharded(layout.nbytes):
            # If this process dies now, its successor knows which blocks to free.
            self._amend(lambda claim: claim | {"layout": layout.to_document()}, deadline)
        waiters: set[str] = set()

        def publish(entry: Document) -> Document:
            waiters.update(entry.get("waiters", ()))
            return entries.published(self._name, layout) if self.has_claim(entry) else entry

        with undoing(partial(self._discard, layout)):
            matrix = None if value is None else value.reshape(layout.matrix)
            self._store(layout).create(matrix, deadline)
            entry = self._entry.update(publish, deadline)
            self._done.set()
            self._wake_ups.wake(waiters)
            if not entries.holds(entry, layout):
                self._store(layout).destroy(deadline)
        return entry

    def _discard(self, layout: Layout, deadline: Deadline) -> None:
        if not entries.holds(self._entry.read(deadline), layout):
            with suppress(PeerLost):  # the name must not be lost along with one of the servers
                self._store(layout).destroy(deadline)

    def _withdraw(self, deadline: Deadline) -> None:
        def leave(entry: Document) -> Document:
            return {k: v for k, v in entry.items() if k != "claim" or not self.has_claim(entry)}

        if not self._done.is_set():
            self._wake_ups.wake(self._entry.update(leave, deadline).get("waiters", ()))
            self._done.set()

    def _send_heartbeats(self, thread: CallThread) -> None:
        def heartbeat(claim: Document) -> Document:
            return claim | {"heartbeats": claim["heartbeats"] + 1}

        while not self._done.wait(HEARTBEAT_INTERVAL) and self._amend(
            heartbeat, self._servers.deadline()
        ):
            pass

    def _amend(self, change: Callable[[Document], Document], deadline: Deadline) -> bool:
        """Returns whether the claim is still this task's."""

        def amend(entry: Document) -> Document:
            return entry | {"claim": change(entry["claim"])} if self.has_claim(entry) else entry

        return self.has_claim(self._entry.update(amend, deadline))
