"""Mutual exclusion across tasks.

A lock is a document that names its holder and lists its waiters in order. It is never handed over:
a waiter takes it, so that one which died or froze while waiting cannot become its holder.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from functools import partial
from types import TracebackType

from tfcluster.errors import ClusterTimeout, TFClusterError
from tfcluster.sync import barrier
from tfcluster.sync.activity import Waiting
from tfcluster.sync.bells import RECHECK, Bell, Bells
from tfcluster.sync.cells import Cell, Document
from tfcluster.sync.lines import key_of
from tfcluster.sync.servers import Deadline, Servers
from tfcluster.tracing import spans

_COURTESY = 0.25
"""How long a free lock is left to the waiters in front, before they are passed over. It is real
time, so that a waiter in the debugger does not keep the others from a free lock."""

_log = logging.getLogger("tfcluster")


class Locks:
    """The locks of one client, and which of its threads holds which."""

    def __init__(self, servers: Servers, bells: Bells, verify: Callable[[Deadline], None]) -> None:
        self.servers = servers
        self.verify = verify
        self.bells = bells
        self.held: dict[tuple[str, threading.Thread], _Claim] = {}


class Lock:
    """A context manager. It can be entered again after it was left, and by several threads."""

    def __init__(self, locks: Locks, name: str, timeout: float) -> None:
        self.name = name
        self._locks = locks
        self._timeout = timeout

    def __enter__(self) -> None:
        owner = self.name, threading.current_thread()
        if owner in self._locks.held:
            raise TFClusterError(
                f'This thread of {self._locks.servers.task} already holds lock "{self.name}", and '
                "would wait for itself. Locks are not re-entrant: take it once, further out."
            )
        claim, deadline = (
            _Claim(self._locks, self.name),
            self._locks.servers.deadline(self._timeout),
        )
        self._locks.verify(deadline)
        try:
            claim.acquire(deadline)
            self._locks.held[owner] = claim
        except BaseException as error:
            self._locks.held.pop(owner, None)
            self._locks.servers.clean_up(deadline, claim.withdraw, error)
            raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        raised: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        claim = self._locks.held.pop((self.name, threading.current_thread()), None)
        if claim is None:
            raise TFClusterError(f'Lock "{self.name}" must be left by the thread that took it.')
        deadline = self._locks.servers.deadline()
        try:
            claim.withdraw(deadline)
        except BaseException as error:
            self._locks.servers.clean_up(deadline, claim.withdraw, error)
            raise
        finally:
            spans.record("holding", self.name, claim.taken)


class _Claim:
    """One attempt to take a lock, until it is withdrawn."""

    def __init__(self, locks: Locks, name: str) -> None:
        self._servers, self._bells, self._name = locks.servers, locks.bells, name
        self._cell = Cell(self._servers, key_of("lock", name))
        self._id = secrets.token_hex(8)
        self._me = {"id": self._id, "task": self._servers.task, "attempt": self._servers.attempt}
        self.taken = 0
        self._seen: Document = {}
        self._overdue: Document | None = None

    def acquire(self, deadline: Deadline) -> None:
        bell = self._bells.take(deadline)
        try:
            with spans.span("lock", self._name), Waiting("lock", self._name) as waiting:
                self._contend(bell, deadline, waiting)
            self.taken = time.time_ns()
        finally:
            self._bells.give_back(bell)

    def withdraw(self, deadline: Deadline) -> None:
        """Gives up the lock, or the place in its queue."""

        def leave(lock: Document) -> Document:
            holder = lock.get("holder")
            return _document(None if holder == self._me else holder, self._others(lock))

        lock = self._cell.update(leave, deadline, self._seen)
        if lock and not lock["holder"]:
            self._bells.ring([lock["waiters"][0]["bell"]])

    def _contend(self, bell: Bell, deadline: Deadline, waiting: Waiting) -> None:
        warned = False
        free: Document | None = None
        free_since = 0.0
        while True:
            last_try = deadline.left <= 0
            lock = self._cell.update(lambda lock: self._step(lock, bell), deadline, self._seen)
            self._seen, holder = lock, lock["holder"]
            if holder == self._me:
                return
            waiting.on([holder["task"]] if holder else [])
            if not holder:
                turn = lock["waiters"][0]
                if turn != free:
                    free, free_since = turn, time.monotonic()
                if time.monotonic() - free_since >= _COURTESY:
                    self._overdue = turn
                else:
                    self._bells.wait(bell, _COURTESY, lambda: False)
                continue
            free = self._overdue = None
            if last_try:
                raise self._timeout_error(holder, deadline.waited)
            if not warned and deadline.waited >= barrier.SLOW_WAIT:
                warned = True
                _log.warning(
                    'Lock "%s" has been awaited for over %.0f s. %s holds it.',
                    *(self._name, deadline.waited, holder["task"]),
                )
            self._bells.wait(bell, deadline.nap(RECHECK), partial(self._is_dead, holder))

    def _step(self, lock: Document, bell: Bell) -> Document:
        holder = lock.get("holder")
        if holder == self._me:
            return lock
        if holder and self._is_dead(holder):
            holder = None
        waiters = [each for each in lock.get("waiters", ()) if not self._is_dead(each)]
        if not holder and waiters and waiters[0] == self._overdue:
            del waiters[0]
        if all(each["id"] != self._id for each in waiters):
            waiters.append({**self._me, "bell": bell.address})
        if not holder and waiters[0]["id"] == self._id:
            return _document(self._me, waiters[1:])
        return _document(holder, waiters)

    def _others(self, lock: Document) -> list[Document]:
        waiters = lock.get("waiters", ())
        return [each for each in waiters if each["id"] != self._id and not self._is_dead(each)]

    def _is_dead(self, claim: Document) -> bool:
        return claim["id"] != self._id and self._servers.has_died(claim["task"], claim["attempt"])

    def _timeout_error(self, holder: Document, waited: float) -> ClusterTimeout:
        task = holder["task"]
        who = f"another thread or process named {task}" if task == self._servers.task else task
        log = self._servers.peers[task].log
        return ClusterTimeout(
            f'Lock "{self._name}" timed out after {waited:.1f} s: {who} holds it. Raise the '
            f"timeout, or check on {task}: only the launcher can free a dead task's lock."
            + (f" Log: {log}" if log else "")
        )


def _document(holder: Document | None, waiters: list[Document]) -> Document:
    return {"holder": holder, "waiters": waiters} if holder or waiters else {}
