"""Writes to a stream from a thread, so that a slow, stuck or closed reader cannot stall a run."""

import os
import select
import sys
import threading
from collections import deque
from collections.abc import Callable

_CAPACITY = 1 << 20
_WAIT_FOR_ROOM = 0.5
_WRITE_SIZE = 4096


class BackgroundWriter:
    """Task output waits briefly for room, and is then skipped: the logs have all of it."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write
        self._queue: deque[str] = deque()
        self._size = 0
        self._progress = 0
        self._skipped = 0
        self._open = True
        self._changed = threading.Condition()
        self._thread = threading.Thread(
            target=self._write_queued, name="tfcluster-console", daemon=True
        )
        self._thread.start()

    def put(self, text: str, essential: bool = False) -> None:
        with self._changed:
            if not essential and (
                self._skipped
                or not self._changed.wait_for(lambda: self._size < _CAPACITY, _WAIT_FOR_ROOM)
            ):
                self._skipped += text.count("\n")
            elif self._open:
                self._enqueue(text)

    def flush(self, timeout: float) -> bool:
        """Waits for as long as the reader takes something every `timeout` seconds."""
        with self._changed:
            while self._size:
                before = self._progress
                if not self._changed.wait(timeout) and self._progress == before:
                    return False
        return True

    def close(self, timeout: float) -> bool:
        """Returns whether the reader took everything."""
        flushed = self.flush(timeout)
        with self._changed:
            self._shut()
        if flushed:
            self._thread.join(timeout)
        return flushed

    def _enqueue(self, text: str) -> None:
        self._queue.append(text)
        self._size += len(text)
        self._changed.notify_all()

    def _shut(self) -> None:
        self._open, self._size, self._skipped = False, 0, 0
        self._queue.clear()
        self._changed.notify_all()

    def _write_queued(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or not self._open)
                if not self._open:
                    return
                text = self._queue.popleft()
            try:
                start = 0
                while start < len(text):
                    # Whole lines in small writes, which another writer to a pipe cannot split.
                    end = (
                        text.rfind("\n", start, start + _WRITE_SIZE) + 1
                        or text.find("\n", start) + 1
                    )
                    self._write(text[start : end or None])
                    start = end or len(text)
                    self._progress += 1
            except (OSError, ValueError):  # nobody reads any more
                with self._changed:
                    self._shut()
                return
            with self._changed:
                self._size = max(0, self._size - len(text))
                if self._skipped and not self._queue:
                    count, self._skipped = self._skipped, 0
                    self._enqueue(f"tfcluster: Skipped {count} lines that came too fast to show.\n")
                self._changed.notify_all()


def descriptor_writer(fd: int) -> Callable[[str], None]:
    """Bypasses sys.stdout, whose lock a stuck thread would hold when Python exits."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"

    def write(text: str) -> None:
        data = text.encode(encoding, "replace")
        while data:
            try:
                data = data[os.write(fd, data) :]
            except BlockingIOError:  # another program left the stream non-blocking
                select.select([], [fd], [])

    return write


def write_to_stdout(text: str) -> None:
    """Looks sys.stdout up each time, since notebooks and test runners replace it."""
    if stream := sys.stdout:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
