"""Helper threads that make the calls into TensorFlow.

A call on a dead or frozen server can hang past every timeout, and Ctrl-C does not interrupt it. So
the caller only ever waits for a helper, and can walk away from it. The helpers are daemons, which
rules out concurrent.futures: it joins its threads when the interpreter exits.

`CallThreadPool.start` and `WorkItem.wait` run in the caller's thread, so they hold up
under an interrupt at any point. No signal handler runs in a helper.
"""

import hashlib
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from operator import methodcaller
from typing import Any, Generic, TypeVar

from tfcluster.errors import Abandoned, TFClusterError
from tfcluster.sync.operations.forking import refuse_in_fork
from tfcluster.sync.operations.scopes import Scope
from tfcluster.system.wake_up import WakeUp

T = TypeVar("T")

# Keys are positive, and leave room above them for a few neighbours.
_KEY_BITS = 62

_this_thread = threading.local()


def random_key() -> int:
    return secrets.randbits(_KEY_BITS) + 1


def key_of(*parts: str) -> int:
    """The key under which every task finds the thing with this name in a server's tables."""
    digest = hashlib.blake2b("\0".join(parts).encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "big") >> (64 - _KEY_BITS)) + 1


def current_line() -> "CallThread | None":
    """None in any thread but a helper."""
    return getattr(_this_thread, "line", None)


class WorkItem(Generic[T]):
    """One piece of work for a helper. One thread at a time waits for it."""

    def __init__(self, work: "Callable[[CallThread], T]", scope: Scope | None = None) -> None:
        """The job is abandoned once `scope` is over."""
        self.scope = scope
        self.finished = False
        self.last_watched = time.monotonic()
        self.call: Any = None
        """The call on a server that it is in, for the thread that keeps its deadline."""
        self.undos: list[Any] = []
        """Of the operation that it runs."""
        self._work = work
        self._abandoned = False
        self._awaited: WorkItem[Any] | None = None
        self._error: BaseException | None = None
        self._wake_up = WakeUp()

    @property
    def abandoned(self) -> bool:
        return self._abandoned or (self.scope is not None and self.scope.over)

    def abandon(self) -> None:
        self._abandoned = True
        if awaited := self._awaited:
            awaited._wake_up.wake()

    def wait(self, seconds: float) -> bool:
        """Whether it has finished. A helper's wait ends early if its own job is abandoned."""
        if not self.finished:
            if line := current_line():
                line.job._awaited = self
            self._wake_up.sleep(seconds)
            if line:
                line.job._awaited = None
        return self.finished

    def take_result(self) -> T:
        """The job lets go of it, since the helper may hold the job for a moment longer."""
        if self._error is not None:
            raise self._error
        result = self._result
        del self._result
        return result

    def run(self, line: "CallThread") -> None:
        try:
            self._result = self._work(line)
        except BaseException as error:
            self._error = error
        del self._work

    def finish(self, error: BaseException | None = None) -> None:
        self._error = error or self._error
        self.finished = True
        self._wake_up.wake()


Inbox = queue.SimpleQueue[WorkItem[Any] | None]


class CallThread:
    """One helper thread. It has one step in flight at most, so a counter can tell them apart."""

    job: WorkItem[Any]
    thread: threading.Thread

    def __init__(self) -> None:
        self.key = random_key()
        self.inbox = Inbox()
        self.repeats = 0
        """How many steps were sent again. The first try of one may still be running."""
        self._ticket = 0

    def next_ticket(self) -> int:
        self._ticket += 1
        return self._ticket


class CallThreadPool:
    """As many helpers as there have been calls at once, and a thread that starts more."""

    def __init__(self, at_least: int) -> None:
        self.closed = False
        self._at_least = at_least
        self._idle: list[Inbox] = []
        self._all: list[CallThread] = []
        self._dispatcher = CallThread()
        _start_thread(self._dispatcher, self._dispatch)

    def check(self) -> None:
        """Raises Abandoned if nobody wants what this thread is doing any more."""
        line = current_line()
        if self.closed or (line and line.job.abandoned):
            raise Abandoned

    def start(self, work: Callable[[CallThread], T], scope: Scope | None = None) -> WorkItem[T]:
        refuse_in_fork()
        if self.closed:
            raise Abandoned
        job = WorkItem(work, scope)
        try:
            # idle.pop().put(job) as one call into C, so that no interrupt can come between them.
            next(map(methodcaller("put", job), iter(self._idle.pop, None)))
        except IndexError:
            self._dispatcher.inbox.put(job)
        return job

    def starter(self, work: Callable[[CallThread], object]) -> Callable[[Any], None]:
        """A callback for a weak reference. It starts the work once, and runs no Python code."""
        return partial(self._dispatcher.inbox.put, WorkItem(work))

    def drain(self, seconds: float) -> None:
        """Waits until no helper is busy, or gives up."""
        end = time.monotonic() + seconds
        while len(self._idle) < len(self._all) and time.monotonic() < end:
            time.sleep(0.002)

    def close(self, last: Iterable[Callable[[CallThread], object]], seconds: float) -> None:
        """Abandons all jobs, does the `last` works, and waits for the helpers, or gives up."""
        self.closed = True
        for line in self._all:
            if job := getattr(line, "job", None):
                job.abandon()
        for work in last:
            self._dispatcher.inbox.put(WorkItem(work))
        self._dispatcher.inbox.put(None)
        end = time.monotonic() + seconds
        self._dispatcher.thread.join(seconds)
        for line in self._all:
            if line.thread is not threading.current_thread():
                line.thread.join(max(end - time.monotonic(), 0))

    def _dispatch(self, own: CallThread) -> None:
        with suppress(TFClusterError):
            while len(self._all) < self._at_least:
                self._idle.append(self._new_helper())
        while job := own.inbox.get():
            try:
                self._free_helper().put(job)
            except TFClusterError as error:
                if self.closed:  # Python 3.12 starts no thread once it is exiting
                    job.run(own)
                job.finish(error)
            del job
        for line in self._all:
            line.inbox.put(None)

    def _free_helper(self) -> Inbox:
        with suppress(IndexError):
            return self._idle.pop()
        return self._new_helper()

    def _new_helper(self) -> Inbox:
        line = CallThread()
        _start_thread(line, self._serve)
        self._all.append(line)
        return line.inbox

    def _serve(self, line: CallThread) -> None:
        _this_thread.line = line
        while job := line.inbox.get():
            line.job = job
            job.run(line)
            # An idle helper must not keep a large result alive.
            del line.job
            self._idle.append(line.inbox)
            job.finish()
            del job


def _start_thread(line: CallThread, target: Callable[[CallThread], None]) -> None:
    line.thread = threading.Thread(None, target, "tfcluster", [line], daemon=True)
    try:
        line.thread.start()
    except RuntimeError as error:
        raise TFClusterError(
            f"Barriers, locks and variables need another thread here: {error}. Use them "
            "before the script ends, and check the limit on processes (`ulimit -u`)."
        ) from None
