"""Lets one thread sleep until another wakes it, in a way that holds up under signal handlers.

An Event is several times slower, and an interrupt can leave its inner lock held. SimpleQueue.get
loses its timeout, and blocks for ever, after a handler that outlasts that timeout.
"""

import threading
from contextlib import suppress


class WakeUp:
    """A wake-up that comes early is kept for the next sleep. Several count as one."""

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def sleep(self, seconds: float | None) -> bool:
        """Returns whether it was woken."""
        return self._lock.acquire(timeout=-1 if seconds is None else max(seconds, 0))

    def wake(self) -> None:
        with suppress(RuntimeError):  # a wake-up is pending already
            self._lock.release()
