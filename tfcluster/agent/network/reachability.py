"""Checks that hosts can reach each other's task ports, before any task runs.

TensorFlow waits silently and for ever for a peer behind a firewall. Each port answers with its
task's name and the run's password, so that an unrelated server at that address fails the check.
"""

import contextlib
import errno
import os
import socket
import struct
from collections import deque
from collections.abc import Callable
from functools import partial

from tfcluster.errors import LaunchError
from tfcluster.protocol.messages import Dial
from tfcluster.system.addresses import host_of, port_of
from tfcluster.system.event_loop import EventLoop
from tfcluster.system.loopback import wildcard_socket

MAX_CONCURRENT_DIALS = 64
_RESET = struct.pack("ii", 1, 0)  # a close with this leaves nothing in TIME_WAIT


class Listeners:
    """They answer on the tasks' ports until the check is over."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._sockets: list[socket.socket] = []

    def open(self, ports: dict[str, int], password: str) -> None:
        for task, port in ports.items():
            try:
                self._sockets.append(listener := wildcard_socket())
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                listener.bind(("", port))
                listener.listen(socket.SOMAXCONN)
            except OSError as error:
                raise LaunchError(
                    f"{task} cannot listen on port {port}: {error.strerror}. Choose another."
                ) from None
            listener.setblocking(False)
            answer = partial(self._answer, listener, _expected_reply(password, task))
            self._loop.on_readable(listener.fileno(), answer)

    def close(self) -> None:
        while self._sockets:
            with self._sockets.pop() as listener:
                self._loop.on_readable(listener.fileno(), None)

    def _answer(self, listener: socket.socket, reply: bytes) -> None:
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            connection.send(reply)


class Dialer:
    """Calls `done` once, with the reason for each task whose port could not be reached."""

    def __init__(
        self, loop: EventLoop, order: Dial, done: Callable[[dict[str, str]], None]
    ) -> None:
        self._loop, self._done, self._password = loop, done, order.password
        self._queue = deque(order.targets.items())
        self._dialing: dict[socket.socket, str] = {}
        self._failures: dict[str, str] = {}
        self._timer = loop.later(order.timeout, partial(self._give_up, order.timeout))
        self._dial_more()

    def _dial_more(self) -> None:
        while self._queue and len(self._dialing) < MAX_CONCURRENT_DIALS:
            task, address = self._queue.popleft()
            try:
                self._dial(task, address)
            except OSError as error:
                self._failures[task] = error.strerror or str(error)
        if not self._dialing:
            self._timer.cancel()
            self._done(self._failures)

    def _dial(self, task: str, address: str) -> None:
        family, kind, _, _, target = socket.getaddrinfo(
            host_of(address), port_of(address), type=socket.SOCK_STREAM
        )[0]
        sock = socket.socket(family, kind)
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
        if (code := sock.connect_ex(target)) not in (0, errno.EINPROGRESS):
            sock.close()
            raise OSError(code, os.strerror(code))
        self._dialing[sock] = task
        self._loop.on_readable(sock.fileno(), partial(self._read_reply, sock))

    def _read_reply(self, sock: socket.socket) -> None:
        try:
            right = sock.recv(256) == _expected_reply(self._password, self._dialing[sock])
            self._finish(sock, "" if right else "something else answers there")
        except BlockingIOError:
            return
        except OSError as error:
            self._finish(sock, error.strerror or str(error))
        self._dial_more()

    def _finish(self, sock: socket.socket, failure: str) -> None:
        task = self._dialing.pop(sock)
        if failure:
            self._failures[task] = failure
        self._loop.on_readable(sock.fileno(), None)
        sock.close()

    def _give_up(self, seconds: float) -> None:
        for sock in list(self._dialing):
            self._finish(sock, f"no answer in {seconds:.0f} s")
        self._done(self._failures)


def _expected_reply(password: str, task: str) -> bytes:
    return f"{password} {task}".encode()
