"""Who waits at a queue, and whose turn it is.

A waiter is a string: the handle of its wake-up queue, and a line that says whose it is.
"""

import json
from functools import cache
from typing import NamedTuple

from tfcluster.peers import Owner
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.primitives.wake_up import WakeUpQueue, WakeUpQueues
from tfcluster.sync.queues import steps
from tfcluster.sync.queues.record import QueueRecord
from tfcluster.sync.queues.steps import Side
from tfcluster.sync.rpc.link import ints
from tfcluster.sync.rpc.servers import Servers


def new_waiter(wake_up: WakeUpQueue, owner: Owner) -> bytes:
    """The sequence number tells it from earlier waiters that had the same wake-up queue."""
    return b"%b\n[%d,%b]" % (wake_up.handle, wake_up.sequence_number, _as_json(owner))


@cache
def _as_json(owner: Owner) -> bytes:
    return json.dumps(owner).encode()


def owner_of(waiter: bytes) -> Owner:
    return Owner(*json.loads(waiter.rpartition(b"\n")[2])[1])


class QueueView(NamedTuple):
    """A queue at one moment."""

    size: int
    room: int
    closed: bool
    waiters: dict[Side, list[bytes]]

    def due(self, side: Side) -> list[bytes]:
        """The waiters whose next attempt ends their wait."""
        if self.closed and (side == "put" or not self.size):
            return self.waiters[side]
        return self.waiters[side][: self.room if side == "put" else self.size]


def look(servers: Servers, record: QueueRecord, deadline: Deadline) -> QueueView:
    counts, putters, getters = servers.run(servers.home, (steps.look,), deadline, ints(record.key))
    head, tail, closed = map(int, counts)
    room = max(record.capacity - (tail - head), 0)
    return QueueView(tail - head, room, bool(closed), {"put": [*putters], "get": [*getters]})


def wake_due(
    servers: Servers, wake_ups: WakeUpQueues, record: QueueRecord, deadline: Deadline
) -> None:
    """For after any change but a successful attempt, which wakes the next waiter itself."""
    view = look(servers, record, deadline)
    # Once it is closed, those who will get no item must know to watch for the end.
    getters = view.waiters["get"] if view.closed else view.due("get")
    handles = [waiter.rpartition(b"\n")[0] for waiter in (*view.due("put"), *getters)]
    wake_ups.wake_now(handles, deadline)
