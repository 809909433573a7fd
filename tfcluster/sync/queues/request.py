"""One put or get, on a call thread. `steps` has what an attempt does on the server.

1. It attempts. If that fails it has joined the waiters, so it sleeps until it is woken, and
   attempts again. At a contended queue it first tries without joining: see `pace`.
2. If no wake-up comes, it looks at the queue. A waiter that has died, or that leaves its turn
   unused, is dropped. That one joins again if it was only frozen.
3. It times out only after an attempt whose receipt says to wait. So a put that timed out did not
   happen, and a get that timed out took nothing.
4. If it is abandoned, its undo leaves the waiters, and makes the last attempt void unless that has
   run. An item that was taken, and has not reached the caller, is put back.

So a death loses only an item that the dying process had asked for and been sent.
"""

import time
from collections.abc import Callable

from tfcluster.errors import QueueClosed, TFClusterError
from tfcluster.sync import barrier
from tfcluster.sync.operations.activity import Waiting, WaitKind
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.operations.operation import undo_at_exit, undoing
from tfcluster.sync.primitives.wake_up import RECHECK, WakeUpQueue, WakeUpQueues
from tfcluster.sync.queues import steps, timeouts, waiters
from tfcluster.sync.queues.pace import PAUSE
from tfcluster.sync.queues.record import QueueRecord
from tfcluster.sync.queues.steps import CLOSED, MUST_WAIT, NO_WAITER, NUMBER_BYTES, OTHER_SIDE, Side
from tfcluster.sync.rpc.link import Program, ints, strings
from tfcluster.sync.rpc.servers import Servers

_TURN_TIMEOUT = 0.25
"""How long a waiter may leave its turn unused before it is dropped. It is real time, so that a
waiter in the debugger holds nobody up."""

_SHORT_SLEEP = 0.05
"""Between looks, while a waiter ahead has its turn. Also before the first, which most waits in a
busy queue then never need."""

_KINDS: dict[Side, WaitKind] = {"put": "room in queue", "get": "item from queue"}


class QueueRequest:
    def __init__(
        self, servers: Servers, wake_ups: WakeUpQueues, record: QueueRecord, side: Side
    ) -> None:
        self._servers, self._wake_ups, self._record, self._side = servers, wake_ups, record, side
        self._wake_up: WakeUpQueue | None = None
        """Its key is the sender of the steps. It is kept for as long as one may be on its way."""
        self._is_waiter = False
        self._taken = b""
        self._due_since: dict[bytes, float] = {}

    def run(self, item: bytes, deadline: Deadline) -> bytes:
        """Puts the item, or gets one. A get leaves an undo, which puts its item back."""
        self._record.join(self._side, deadline)
        pace = self._record.paces[self._side]
        with undoing(self._undo):
            wake_up = self._begin(deadline)
            self._me = waiters.new_waiter(wake_up, self._servers.owner)
            program = steps.attempt, self._side, len(wake_up.handle)

            def attempt(waiter: bytes = self._me) -> bytes:
                self._servers.pause_with_caller()  # a caller in the debugger must take no item
                wake_up.sequence_number += 1
                return self._send(program, deadline, waiter, item)

            self._is_waiter = True
            receipt = MUST_WAIT
            if pace.is_contended and deadline.left > PAUSE and not (receipt := attempt(NO_WAITER)):
                time.sleep(pace.next_pause())
            receipt = receipt or attempt() or self._wait(wake_up, attempt, deadline)
            if succeeded := receipt not in (MUST_WAIT, CLOSED):
                self._end(receipt)
                pace.note(int(receipt[:NUMBER_BYTES]))
                if self._taken:
                    undo_at_exit(self._undo)
            else:
                self._undo(deadline)
        if not succeeded:
            raise self._closed_error() if receipt == CLOSED else self._timeout_error(deadline)
        return receipt[NUMBER_BYTES:]

    def _wait(
        self, wake_up: WakeUpQueue, attempt: Callable[[], bytes], deadline: Deadline
    ) -> bytes:
        """Returns the receipt of the last attempt."""
        record, side, peers = self._record, self._side, self._servers.peers
        warned = False
        with Waiting(_KINDS[side], record.name, deadline.waited) as waiting:
            while True:
                others = self._without_self(record.tasks(OTHER_SIDE[side], deadline))
                waiting.on(timeouts.awaited(others, peers))
                if not warned and deadline.waited >= barrier.SLOW_WAIT:
                    timeouts.warn_slow(record.name, side, deadline.waited, others, peers)
                    warned = True
                if not self._sleep(wake_up, deadline):
                    return MUST_WAIT
                if receipt := attempt():
                    return receipt

    def _sleep(self, wake_up: WakeUpQueue, deadline: Deadline) -> bool:
        """Until another attempt is worth making. Returns False if the wait has timed out.

        It does not time out while another waiter has its turn, since that one may be dead. A get
        would then report as empty a queue whose items nobody takes.
        """

        def woken(seconds: float) -> bool:
            return seconds > 0 and self._wake_ups.wait(wake_up, seconds, lambda: False)

        if woken(deadline.sleep_time(_SHORT_SLEEP)):
            return True
        while True:
            timed_out = deadline.left <= 0
            view = waiters.look(self._servers, self._record, deadline)
            listed, due = view.waiters[self._side], view.due(self._side)
            if self._me in due or self._me not in listed:
                return True
            if self._drop_absent(listed, due, deadline):
                continue
            if not due and timed_out:
                return False
            if woken(_SHORT_SLEEP if due else deadline.sleep_time(RECHECK)) or not due:
                return True

    def _drop_absent(self, listed: list[bytes], due: list[bytes], deadline: Deadline) -> bool:
        servers, now = self._servers, time.monotonic()
        self._due_since = {waiter: self._due_since.get(waiter, now) for waiter in due}
        absent = [
            waiter
            for waiter in listed[: listed.index(self._me)]
            if now - self._due_since.get(waiter, now) >= _TURN_TIMEOUT
            or (due and servers.has_died(waiters.owner_of(waiter)))
        ]
        if absent:
            feeds = ints(self._record.key), strings(absent)
            servers.run(servers.home, (steps.drop, self._side), deadline, *feeds)
            waiters.wake_due(servers, self._wake_ups, self._record, deadline)
        return bool(absent)

    def _undo(self, deadline: Deadline) -> None:
        """Each part notes that it is done, and repeats its step id until then."""
        if self._is_waiter:
            self._end(self._send((steps.leave, self._side), deadline, self._me))
        if self._taken:
            if self._wake_up is None:
                self._begin(deadline)
            self._send((steps.put_back,), deadline, self._taken)
            self._end(MUST_WAIT)
        waiters.wake_due(self._servers, self._wake_ups, self._record, deadline)

    def _begin(self, deadline: Deadline) -> WakeUpQueue:
        self._wake_up = self._wake_ups.take(deadline)
        self._wake_up.sequence_number += 1
        return self._wake_up

    def _send(self, program: Program, deadline: Deadline, *words: bytes) -> bytes:
        wake_up, record = self._wake_up, self._record
        assert wake_up
        numbers = ints(wake_up.key, wake_up.sequence_number, record.key, record.capacity)
        fetched = self._servers.run(self._servers.home, program, deadline, numbers, strings(words))
        return bytes(fetched[0]) if fetched else b""

    def _end(self, receipt: bytes) -> None:
        """For when the last step has been answered, and it is no waiter any more."""
        assert self._wake_up
        has_item = self._side == "get" and receipt not in (MUST_WAIT, CLOSED)
        self._taken, self._is_waiter = receipt if has_item else b"", False
        self._wake_ups.give_back(self._wake_up)
        self._wake_up = None

    def _closed_error(self) -> TFClusterError:
        name = self._record.name
        if self._side == "get":
            return QueueClosed(f'Queue "{name}" is closed, and has no more items.')
        return QueueClosed(
            f'Queue "{name}" is closed, so the item of {self._servers.task} was not put. Close a '
            "queue only once every producer is done, or catch QueueClosed as the signal to stop."
        )

    def _timeout_error(self, deadline: Deadline) -> TFClusterError:
        waited, peers = deadline.waited, self._servers.peers
        others = self._record.tasks(OTHER_SIDE[self._side], deadline, max_age=0)
        others = self._without_self(others)
        return timeouts.timeout_error(self._record.name, self._side, waited, others, peers)

    def _without_self(self, tasks: list[str]) -> list[str]:
        """A task that both puts and gets is to blame only if no other is."""
        return [task for task in tasks if task != self._servers.task] or tasks
