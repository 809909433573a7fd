"""A queue's register: its capacity, and the tasks that put and get, whom a long wait is for."""

import time

from tfcluster.sync.operations.call_threads import key_of
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.primitives.register import Document, Register
from tfcluster.sync.primitives.wake_up import RECHECK
from tfcluster.sync.queues.pace import Pace
from tfcluster.sync.queues.steps import OTHER_SIDE, Side
from tfcluster.sync.rpc.servers import Servers

_MOST_TASKS = 64  # of each side, since every `connect` has a new name


class QueueRecord:
    def __init__(self, servers: Servers, name: str, capacity: int, deadline: Deadline) -> None:
        """Creates the queue, unless it exists. Raises ValueError if it has another capacity."""
        self.name, self.capacity, self.key = name, capacity, key_of("queue", name)
        self.paces = {side: Pace() for side in OTHER_SIDE}
        self._task = servers.task
        self._register = Register(servers, "queues", self.key)
        new = {"capacity": capacity, "creator": self._task, "put": [], "get": []}
        self._known = known = self._register.update(lambda found: found or new, deadline)
        self._read_at = time.monotonic()
        self._joined = {side for side in OTHER_SIDE if self._task in known[side]}
        if known["capacity"] != capacity:
            raise ValueError(
                f'Queue "{name}" has capacity {known["capacity"]}, which {known["creator"]} '
                f"gave it, but {self._task} asks for capacity {capacity}. Pass "
                f"capacity={known['capacity']} wherever it is opened, or use another name."
            )

    def join(self, side: Side, deadline: Deadline) -> None:
        """Notes that this task puts or gets. Only the first call takes steps."""

        def add(found: Document) -> Document:
            if self._task in found[side]:
                return found
            return found | {side: [*found[side][1 - _MOST_TASKS :], self._task]}

        if side not in self._joined:
            self._known = self._register.update(add, deadline, self._known)
            self._joined.add(side)

    def tasks(self, side: Side, deadline: Deadline, max_age: float = RECHECK) -> list[str]:
        """Those that have tried to put, or to get, as of at most `max_age` seconds ago."""
        if time.monotonic() - self._read_at >= max_age:
            self._known, self._read_at = self._register.read(deadline), time.monotonic()
        return sorted(self._known[side])
