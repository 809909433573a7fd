"""Lets only a few tasks at a time stage an update of a huge variable, which bounds a ps's memory.

No guarantee rests on this, so a turn may be taken from a task that only seems frozen.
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
"""On one server. From here on a turn costs under a hundredth of the update."""

TIMEOUT = 15.0
"""How long no turn may end before the oldest is taken away."""

_AT_ONCE = 2  # one task copies while the other's update is applied
_POLL = 0.02


class StagingSemaphore:
    def __init__(self, servers: Servers, layout: Layout) -> None:
        self._servers, self._layout = servers, layout
        self._cell = Register(servers, "turns", key_of(layout.id))

    @contextmanager
    def take(self, deadline: Deadline) -> Iterator[None]:
        if self._layout.nbytes < HUGE_BYTES * len(self._layout.servers):
            yield
            return
        me = [secrets.token_hex(8), *self._servers.owner]

        def leave(until: Deadline) -> None:
            self._cell.update(lambda turns: _without(turns, [me]), until)

        with undoing(leave):
            self._wait(me, deadline)
            yield
            leave(deadline)

    def _wait(self, me: list[object], deadline: Deadline) -> None:
        """Tasks stand in one line, and those at its front have the turns."""
        front, since = None, time.monotonic()
        stuck: list[list[object]] = []

        def join(turns: Document) -> Document:
            line = turns.get("line", [])
            dead = [entry for entry in line if self._servers.has_died(entry[1:])]
            return _without({"line": line if me in line else [*line, me]}, dead + stuck)

        while me not in (holders := self._cell.update(join, deadline)["line"][:_AT_ONCE]):
            if deadline.left < deadline.seconds / 2:
                return  # memory is the lesser evil
            if holders != front:
                front, since = holders, time.monotonic()
            stuck = holders if time.monotonic() - since > TIMEOUT else []
            time.sleep(_POLL)


def _without(turns: Document, entries: list[list[object]]) -> Document:
    line = [entry for entry in turns.get("line", []) if entry not in entries]
    return {"line": line} if line else {}
