"""A stream of messages on an event loop. Sending never blocks."""

import os
from collections import deque
from collections.abc import Callable

from tfcluster.protocol.messages import Message
from tfcluster.protocol.wire.framing import Decoder, ProtocolError, encode
from tfcluster.system.event_loop import Callback, EventLoop, Timer

_READ_SIZE = 120_000  # under the size from which malloc maps fresh pages for every read


class Channel:
    """Uses the descriptors but does not own them: `on_close` is the time to close them."""

    def __init__(
        self,
        loop: EventLoop,
        read_fd: int,
        write_fd: int,
        on_message: Callable[[Message], object],
        on_close: Callback,
    ) -> None:
        self.on_message = on_message
        self.on_drained: Callback | None = None
        self.backlog = 0  # bytes that are not yet written
        self.received = 0  # bytes
        self.closed = False
        self._loop, self._read_fd, self._write_fd = loop, read_fd, write_fd
        self._on_close = on_close
        self._decoder = Decoder()
        self._unsent: deque[memoryview] = deque()
        self._deferred: list[bytes] = []
        self._flush_timer: Timer | None = None
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)
        loop.on_readable(read_fd, self.read)

    def send(self, message: Message) -> None:
        self.send_encoded(encode(message))

    def defer(self, message: Message, seconds: float) -> None:
        """Sends it in one write with the next message, or by itself after `seconds`."""
        self._deferred += encode(message)
        if not self._flush_timer:
            self._flush_timer = self._loop.later(seconds, lambda: self.send_encoded([]))

    def send_encoded(self, buffers: list[bytes]) -> None:
        if self.closed:
            return
        if self._flush_timer:
            self._flush_timer.cancel()
            buffers = [b"".join([*self._deferred, *buffers[:1]]), *buffers[1:]]
            self._deferred, self._flush_timer = [], None
        waiting = bool(self._unsent)
        if not waiting and len(buffers) == 1:  # the usual case, which needs no queue
            try:
                rest = buffers[0][os.write(self._write_fd, buffers[0]) :]
            except OSError:
                rest = buffers[0]
            if not rest:
                return
            buffers = [rest]
        for buffer in buffers:
            self._unsent.append(memoryview(buffer))
            self.backlog += len(buffer)
        if not waiting and not self._write():
            self._loop.on_writable(self._write_fd, self._resume_writing)

    def read(self) -> bool:
        """Handles what has arrived. Returns whether there may be more."""
        if self.closed:
            return False
        try:
            data = os.read(self._read_fd, _READ_SIZE)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self.received += len(data)
        try:
            for message in self._decoder.feed(data):
                self.on_message(message)
                if self.closed:
                    return False
        except ProtocolError:
            data = b""
        if not data:
            self.close()
        return bool(data)

    def detach(self) -> None:
        """Stops using the descriptors, without a call of `on_close`."""
        if not self.closed:
            self.closed = True
            self._loop.on_readable(self._read_fd, None)
            self._loop.on_writable(self._write_fd, None)
            self._unsent.clear()

    def close(self) -> None:
        if not self.closed:
            self.detach()
            self._on_close()

    def _write(self) -> bool:
        while self._unsent:
            try:
                written = os.write(self._write_fd, self._unsent[0])
            except BlockingIOError:
                return False
            except OSError:
                # The reader sees the end too, after the messages that came before it.
                self._unsent.clear()
                self.backlog = 0
                break
            self.backlog -= written
            if written < len(self._unsent[0]):
                self._unsent[0] = self._unsent[0][written:]
            else:
                self._unsent.popleft()
        return True

    def _resume_writing(self) -> None:
        if self._write():
            self._loop.on_writable(self._write_fd, None)
            if self.on_drained:
                self.on_drained()
