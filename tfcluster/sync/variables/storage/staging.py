"""Lets only a few tasks at a time stage an update of a huge variable, which bounds a ps's memory.

No guarantee rests on this, so a permit may be taken from a task that only seems frozen.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tfcluster.sync.operations.call_threads import key_of
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.operations.operation import undoing
from tfcluster.sync.primitives.register import Document, Register
from tfcluster.sync.rpc.servers import Servers
from tfcluster.sync.values.layout import Layout

HUGE_BYTES = 256 << 20
"""On one server. From here on a permit costs under a hundredth of the update."""

TIMEOUT = 15.0
"""If no permit is given back for this long, those that are held are taken away."""

_AT_ONCE = 2  # one task copies while the other's update is applied
_POLL = 0.02


class StagingSemaphore:
    def __init__(self, servers: Servers, layout: Layout) -> None:
        self._servers, self._layout = servers, layout
        self._register = Register(servers, "staging", key_of(layout.id))

    @contextmanager
    def take(self, deadline: Deadline) -> Iterator[None]:
        if self._layout.nbytes < HUGE_BYTES * len(self._layout.servers):
            yield
            return
        me = [secrets.token_hex(8), *self._servers.owner]

        def leave(until: Deadline) -> None:
            self._register.update(lambda document: _without(document, [me]), until)

        with undoing(leave):
            self._wait(me, deadline)
            yield
            leave(deadline)

    def _wait(self, me: list[object], deadline: Deadline) -> None:
        """Tasks wait in one queue, and those at its front hold the permits."""
        front, since = None, time.monotonic()
        stuck: list[list[object]] = []

        def join(document: Document) -> Document:
            queue = document.get("queue", [])
            dead = [entry for entry in queue if self._servers.has_died(entry[1:])]
            return _without({"queue": queue if me in queue else [*queue, me]}, dead + stuck)

        while me not in (holders := self._register.update(join, deadline)["queue"][:_AT_ONCE]):
            if deadline.left < deadline.seconds / 2:
                return  # better to use more memory than to time out
            if holders != front:
                front, since = holders, time.monotonic()
            stuck = holders if time.monotonic() - since > TIMEOUT else []
            time.sleep(_POLL)


def _without(document: Document, entries: list[list[object]]) -> Document:
    queue = [entry for entry in document.get("queue", []) if entry not in entries]
    return {"queue": queue} if queue else {}
