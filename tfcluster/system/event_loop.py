"""A small event loop over descriptors and timers.

asyncio would do the job, but every barrier and call crosses this loop, and asyncio's cost per
wake-up and at import is several times the work that is done here.
"""

import contextlib
import heapq
import itertools
import os
import select
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from tfcluster.clock import TICK, running_time, stop_ticking, tick

Callback = Callable[[], object]
_EPOLL = hasattr(select, "epoll")


class Timer:
    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class EventLoop:
    """Its timers go by `running_time`. Only `post` may be called from another thread."""

    def __init__(self) -> None:
        # Both have the same interface and flags, except for the unit of time.
        self._poller: Any = select.epoll() if _EPOLL else select.poll()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._posted: deque[Callback] = deque()
        self._running = True
        self._closed = False
        # Re-entrant, because a signal handler may post while its thread is already posting.
        self._post_lock = threading.RLock()
        self._wake_read, self.wake_fd = os.pipe()
        os.set_blocking(self.wake_fd, False)
        self.on_readable(self._wake_read, self._run_posted)

    def on_readable(self, fd: int, callback: Callback | None) -> None:
        self._watch(self._readers, fd, callback)

    def on_writable(self, fd: int, callback: Callback | None) -> None:
        self._watch(self._writers, fd, callback)

    def later(self, seconds: float, callback: Callback) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._timers, (running_time() + seconds, next(self._order), timer))
        return timer

    def post(self, callback: Callback) -> bool:
        """Has the loop run `callback` soon. Returns False if the loop is closed."""
        with self._post_lock:
            if self._closed:
                return False
            self._posted.append(callback)
            with contextlib.suppress(BlockingIOError):
                os.write(self.wake_fd, b"\0")
            return True

    def run(self) -> None:
        try:
            self._run()
        finally:
            stop_ticking()

    def _run(self) -> None:
        while self._running:
            tick()
            timeout = self._run_timers()
            if not self._running:
                return
            for fd, events in self._poller.poll(timeout if _EPOLL else timeout * 1000):
                # Looked up anew, since an earlier callback of this batch may have closed it.
                if events != select.POLLOUT and (reader := self._readers.get(fd)):
                    reader()
                if events != select.POLLIN and (writer := self._writers.get(fd)):
                    writer()

    def stop(self) -> None:
        self._running = False

    def close(self) -> None:
        """Runs what was posted too late for `run`, so that no poster is left waiting."""
        with self._post_lock:
            self._closed = True
        try:
            while self._posted:
                self._posted.popleft()()
        finally:
            if _EPOLL:
                self._poller.close()
            os.close(self._wake_read)
            os.close(self.wake_fd)

    def _watch(self, table: dict[int, Callback], fd: int, callback: Callback | None) -> None:
        before = self._events(fd)
        if callback is None:
            table.pop(fd, None)
        else:
            table[fd] = callback
        after = self._events(fd)
        if before == after:
            return
        if not before:
            try:
                self._poller.register(fd, after)
            except OSError:  # epoll refuses a plain file
                del table[fd]
                raise
        elif after:
            self._poller.modify(fd, after)
        else:
            self._poller.unregister(fd)

    def _events(self, fd: int) -> int:
        reading = select.POLLIN if fd in self._readers else 0
        return reading | (select.POLLOUT if fd in self._writers else 0)

    def _run_timers(self) -> float:
        """Returns how long the loop may sleep."""
        while self._timers:
            when, _, timer = self._timers[0]
            if timer.callback and (left := when - running_time()) > 0:
                return min(left, TICK)
            heapq.heappop(self._timers)
            if timer.callback:
                timer.callback()
        return TICK

    def _run_posted(self) -> None:
        os.read(self._wake_read, 4096)
        while self._posted:
            self._posted.popleft()()
