"""Puts a TERM off until the work is at a point from which it can be resumed."""

import signal
import threading
from typing import Any


class DeferredSigterm:
    """A context manager. Only the main thread can handle signals, so in others it does nothing."""

    def __init__(self, is_enabled: bool) -> None:
        self.is_due = False
        self._is_enabled = is_enabled and threading.current_thread() is threading.main_thread()
        self._usual: Any = None

    def __enter__(self) -> None:
        if self._is_enabled and signal.getsignal(signal.SIGTERM) is not None:  # None is C's own
            self._usual = signal.signal(signal.SIGTERM, self._note)

    def __exit__(self, *_: object) -> None:
        if self._usual is not None and signal.getsignal(signal.SIGTERM) == self._note:
            signal.signal(signal.SIGTERM, self._usual)
        self._usual = None
        if self.is_due:
            self.is_due = False
            signal.raise_signal(signal.SIGTERM)

    def deliver(self) -> None:
        """Lets a TERM that has come do what it would have. It returns if a handler does."""
        if self.is_due:
            self.__exit__()
            self.__enter__()

    def _note(self, *_: object) -> None:
        self.is_due = True
