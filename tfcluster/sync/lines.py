"""Helper threads that make the calls into TensorFlow.

A call on a dead or frozen server can hang past every timeout, and Ctrl-C does not interrupt it. So
the caller only ever waits for a helper, and can walk away from it. The helpers are daemons, which
rules out concurrent.futures: it joins its threads when the interpreter exits.
"""

import hashlib
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

from tfcluster.errors import TFClusterError
from tfcluster.sync.failures import Abandoned

T = TypeVar("T")

# Keys are positive, and leave room above them for a few neighbours.
_KEY_BITS = 62


def random_key() -> int:
    return secrets.randbits(_KEY_BITS) + 1


def key_of(*parts: str) -> int:
    """The key under which every task finds the thing with this name in a server's tables."""
    digest = hashlib.blake2b("\0".join(parts).encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "big") >> (64 - _KEY_BITS)) + 1


class Job(Generic[T]):
    __slots__ = ("_done", "_error", "_result", "_work", "abandoned", "finished")

    def __init__(self, work: "Callable[[Line], T]") -> None:
        self.abandoned = False
        self.finished = False
        self._work = work
        self._error: BaseException | None = None
        # A bare lock wakes its waiter several times faster than an Event.
        self._done = threading.Lock()
        self._done.acquire()

    def wait(self, seconds: float) -> bool:
        if not self.finished and self._done.acquire(timeout=max(seconds, 0)):
            self._done.release()
        return self.finished

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._result

    def run(self, line: "Line") -> None:
        try:
            self._result = self._work(line)
        except BaseException as error:
            self._error = error
        del self._work

    def finish(self) -> None:
        self.finished = True
        self._done.release()


class Line:
    """One helper thread. It has one step in flight at most, so a counter can tell them apart."""

    job: Job[Any]
    thread: threading.Thread

    def __init__(self) -> None:
        self.key = random_key()
        self.inbox: queue.SimpleQueue[Job[Any] | None] = queue.SimpleQueue()
        self.repeats = 0
        """How many steps were sent again. The first try of one may still be running."""
        self._ticket = 0

    def next_ticket(self) -> int:
        self._ticket += 1
        return self._ticket


class Lines:
    """As many helpers as there have been calls at once."""

    def __init__(self) -> None:
        self.closed = False
        self._pid = os.getpid()
        self._idle: list[Line] = []
        self._all: list[Line] = []

    @property
    def forked(self) -> bool:
        return os.getpid() != self._pid

    def start(self, work: Callable[[Line], T]) -> Job[T]:
        if self.closed:
            raise Abandoned
        if self.forked:
            raise TFClusterError(
                "Barriers, locks and variables cannot be used in a fork of the process that "
                "opened them. Start the child with multiprocessing's spawn method."
            )
        try:
            line = self._idle.pop()
        except IndexError:
            line = self._hire()
        job = Job(work)
        line.inbox.put(job)
        return job

    def drain(self, seconds: float) -> None:
        """Waits until no helper is busy, or gives up."""
        end = time.monotonic() + seconds
        while len(self._idle) < len(self._all) and time.monotonic() < end:
            time.sleep(0.002)

    def abandon(self) -> None:
        for line in self._all:
            if job := getattr(line, "job", None):
                job.abandoned = True

    def close(self, last: Iterable[Callable[[Line], object]], seconds: float) -> None:
        """Does the `last` works, and waits until the helpers have ended, or gives up."""
        free = list(self._idle)
        for work in last:
            try:
                self.start(work)
            except TFClusterError:  # Python 3.12 starts no thread once it is exiting
                if free:
                    free[0].inbox.put(Job(work))
        self.closed = True
        end = time.monotonic() + seconds
        for line in self._all:
            line.inbox.put(None)
        for line in self._all:
            if line.thread is not threading.current_thread():
                line.thread.join(max(end - time.monotonic(), 0))

    def _hire(self) -> Line:
        line = Line()
        line.thread = threading.Thread(None, self._serve, "tfcluster", [line], daemon=True)
        try:
            line.thread.start()
        except RuntimeError as error:
            raise TFClusterError(
                f"Barriers, locks and variables need another thread here: {error}. Use them "
                "before the script ends, and check the limit on processes (`ulimit -u`)."
            ) from None
        self._all.append(line)
        return line

    def _serve(self, line: Line) -> None:
        while job := line.inbox.get():
            line.job = job
            job.run(line)
            # An idle helper must not keep a large result alive.
            del line.job
            self._idle.append(line)
            job.finish()
            del job
