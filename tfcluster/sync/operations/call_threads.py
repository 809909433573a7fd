"""Call threads: the threads that make all calls into TensorFlow.

A call on a dead or frozen server can hang past every timeout, and Ctrl-C does not interrupt it. So
the caller only ever waits for a call thread, and can abandon it. The threads are daemons, which
rules out concurrent.futures: it joins its threads when the interpreter exits.

`CallThreadPool.start` and `WorkItem.wait` run in the caller's thread, so they must be safe against
an interrupt at any point. No signal handler runs in a call thread.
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
from tfcluster.system.polling import poll_until
from tfcluster.system.wake_up import WakeUp

T = TypeVar("T")

# Keys are positive, and small enough that key + n, for a run of keys, still fits an int64.
_KEY_BITS = 62

_this_thread = threading.local()


def random_key() -> int:
    return secrets.randbits(_KEY_BITS) + 1


def key_of(*parts: str) -> int:
    """The key under which every task finds the thing with this name in a server's tables."""
    digest = hashlib.blake2b("\0".join(parts).encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "big") >> (64 - _KEY_BITS)) + 1


def current_call_thread() -> "CallThread | None":
    """None in any other kind of thread."""
    return getattr(_this_thread, "call_thread", None)


class WorkItem(Generic[T]):
    """One piece of work for a call thread. One thread at a time waits for it."""

    def __init__(self, work: "Callable[[CallThread], T]", scope: Scope | None = None) -> None:
        """The item is abandoned once `scope` is over."""
        self.scope = scope
        self.finished = False
        self.last_watched = time.monotonic()
        self.call: Any = None
        """The call on a server that it is making, for the thread that keeps its deadline."""
        self.undos: list[Any] = []
        """The undos of the operation that it runs."""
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
        """Whether it has finished. A call thread's wait ends early if its own item is abandoned."""
        if not self.finished:
            if thread := current_call_thread():
                thread.item._awaited = self
            self._wake_up.sleep(seconds)
            if thread:
                thread.item._awaited = None
        return self.finished

    def take_result(self) -> T:
        """The item drops the result, which may be large, since its thread may outlast the call."""
        if self._error is not None:
            raise self._error
        result = self._result
        del self._result
        return result

    def run(self, thread: "CallThread") -> None:
        try:
            self._result = self._work(thread)
        except BaseException as error:
            self._error = error
        del self._work

    def finish(self, error: BaseException | None = None) -> None:
        self._error = error or self._error
        self.finished = True
        self._wake_up.wake()


Inbox = queue.SimpleQueue[WorkItem[Any] | None]


class CallThread:
    """It has at most one step in flight, so its key and a sequence number identify a step."""

    item: WorkItem[Any]
    os_thread: threading.Thread

    def __init__(self) -> None:
        self.key = random_key()
        self.inbox = Inbox()
        self.repeats = 0
        """How many steps were sent again. The first try of one may still be running."""
        self._sequence_number = 0

    def next_sequence_number(self) -> int:
        self._sequence_number += 1
        return self._sequence_number


class CallThreadPool:
    """As many call threads as there have been calls at once, and a dispatcher that starts more."""

    def __init__(self, at_least: int) -> None:
        self.closed = False
        self._at_least = at_least
        self._idle: list[Inbox] = []
        self._all: list[CallThread] = []
        self._dispatcher = CallThread()
        _start_thread(self._dispatcher, self._dispatch)

    def check(self) -> None:
        """Raises Abandoned if nobody wants what this thread is doing any more."""
        thread = current_call_thread()
        if self.closed or (thread and thread.item.abandoned):
            raise Abandoned

    def start(self, work: Callable[[CallThread], T], scope: Scope | None = None) -> WorkItem[T]:
        refuse_in_fork()
        if self.closed:
            raise Abandoned
        item = WorkItem(work, scope)
        try:
            # idle.pop().put(item) as one call into C, so that no interrupt can come between them.
            next(map(methodcaller("put", item), iter(self._idle.pop, None)))
        except IndexError:
            self._dispatcher.inbox.put(item)
        return item

    def starter(self, work: Callable[[CallThread], object]) -> Callable[[Any], None]:
        """A callback for a weak reference. It starts the work once, and runs no Python code."""
        return partial(self._dispatcher.inbox.put, WorkItem(work))

    def drain(self, seconds: float) -> None:
        """Waits until no call thread is busy, or gives up."""
        poll_until(lambda: len(self._idle) >= len(self._all), seconds)

    def close(self, last: Iterable[Callable[[CallThread], object]], seconds: float) -> None:
        """Abandons all items, does the `last` works, and waits for the threads, or gives up."""
        self.closed = True
        for thread in self._all:
            if item := getattr(thread, "item", None):
                item.abandon()
        for work in last:
            self._dispatcher.inbox.put(WorkItem(work))
        self._dispatcher.inbox.put(None)
        end = time.monotonic() + seconds
        self._dispatcher.os_thread.join(seconds)
        for thread in self._all:
            if thread.os_thread is not threading.current_thread():
                thread.os_thread.join(max(end - time.monotonic(), 0))

    def _dispatch(self, own: CallThread) -> None:
        with suppress(TFClusterError):
            while len(self._all) < self._at_least:
                self._idle.append(self._new_thread())
        while item := own.inbox.get():
            try:
                self._free_thread().put(item)
            except TFClusterError as error:
                if self.closed:  # Python 3.12 starts no thread once it is exiting
                    item.run(own)
                item.finish(error)
            del item
        for thread in self._all:
            thread.inbox.put(None)

    def _free_thread(self) -> Inbox:
        with suppress(IndexError):
            return self._idle.pop()
        return self._new_thread()

    def _new_thread(self) -> Inbox:
        thread = CallThread()
        _start_thread(thread, self._serve)
        self._all.append(thread)
        return thread.inbox

    def _serve(self, thread: CallThread) -> None:
        _this_thread.call_thread = thread
        while item := thread.inbox.get():
            thread.item = item
            item.run(thread)
            # An idle thread must not keep a large result alive.
            del thread.item
            self._idle.append(thread.inbox)
            item.finish()
            del item


def _start_thread(thread: CallThread, target: Callable[[CallThread], None]) -> None:
    thread.os_thread = threading.Thread(None, target, "tfcluster", [thread], daemon=True)
    try:
        thread.os_thread.start()
    except RuntimeError as error:
        raise TFClusterError(
            f"Barriers, locks and variables need another thread here: {error}. Use them "
            "before the script ends, and check the limit on processes (`ulimit -u`)."
        ) from None
