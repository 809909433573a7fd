"""A stream of messages for code that has no event loop."""

import select
import socket
import threading
from collections import deque

from tfcluster.protocol.messages import Message
from tfcluster.protocol.wire.framing import Decoder, encode


def socket_address(name: str) -> str:
    """A leading @ stands for Linux's abstract namespace, since no variable can hold a NUL."""
    return "\0" + name[1:] if name.startswith("@") else name


class BlockingChannel:
    """Any thread may send, and one at a time may receive."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._decoder = Decoder()
        self._received: deque[Message] = deque()
        self._poller = select.poll()
        self._poller.register(sock, select.POLLIN)
        self._send_lock = threading.Lock()

    @classmethod
    def to_agent(cls, name: str) -> "BlockingChannel":
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.settimeout(None)  # whatever default the user's code has set
            sock.connect(socket_address(name))
        except OSError:
            sock.close()
            raise
        return cls(sock)

    def send(self, message: Message) -> None:
        with self._send_lock:
            for buffer in encode(message):
                self.socket.sendall(buffer)

    def receive(self) -> Message:
        """Raises EOFError once the other end has gone."""
        while not self._received:
            try:
                data = self.socket.recv(120_000)
            except ConnectionError:
                data = b""
            if not data:
                raise EOFError
            self._received.extend(self._decoder.feed(data))
        return self._received.popleft()

    def wait(self, milliseconds: int) -> bool:
        """Whether there is something to receive.

        A thread that blocks in recv is also woken, for nothing, when the other end reads.
        """
        return bool(self._received or self._poller.poll(milliseconds))

    def close(self) -> None:
        self.socket.close()
