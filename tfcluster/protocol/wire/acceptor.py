"""Accepts connections on a Unix socket, from this user only."""

import socket
from collections.abc import Callable

from tfcluster.system.event_loop import EventLoop
from tfcluster.system.linux import is_own_user


class Acceptor:
    def __init__(
        self,
        loop: EventLoop,
        listener: socket.socket,
        on_connection: Callable[[socket.socket], None],
    ) -> None:
        self._loop, self._listener, self._on_connection = loop, listener, on_connection
        listener.setblocking(False)
        self._listen()

    def accept(self) -> None:
        """Accepts all that are waiting."""
        while True:
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                return
            except OSError:  # out of descriptors: wait for some, rather than spin
                self._loop.on_readable(self._listener.fileno(), None)
                self._loop.later(0.1, self._listen)
                return
            if is_own_user(connection):
                self._on_connection(connection)
            else:
                connection.close()

    def _listen(self) -> None:
        self._loop.on_readable(self._listener.fileno(), self.accept)
