"""Tries the tasks' own ports between hosts before any task runs.

TensorFlow waits for a peer behind a firewall for ever, and without a word. Each port answers with
its task's name and the run's password, so that some other host at that address does not pass.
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

AT_ONCE = 64
_RESET = struct.pack("ii", 1, 0)  # a close with this leaves nothing in TIME_WAIT


class Listeners:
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
            answer = partial(self._answer, listener, _word(password, task))
            self._loop.on_readable(listener.fileno(), answer)

    def close(self) -> None:
        while self._sockets:
            with self._sockets.pop() as listener:
                self._loop.on_readable(listener.fileno(), None)

    def _answer(self, listener: socket.socket, word: bytes) -> None:
        with contextlib.suppress(OSError), listener.accept()[0] as visitor:
            visitor.send(word)


class Dialer:
    """Calls `done` once, with the reason for each task whose port could not be reached."""

    def __init__(
        self, loop: EventLoop, order: Dial, done: Callable[[dict[str, str]], None]
    ) -> None:
        self._loop, self._done, self._password = loop, done, order.password
        self._queue = deque(order.targets.items())
        self._calls: dict[socket.socket, str] = {}
        self._failures: dict[str, str] = {}
        self._timer = loop.later(order.timeout, partial(self._give_up, order.timeout))
        self._go_on()

    def _go_on(self) -> None:
        while self._queue and len(self._calls) < AT_ONCE:
            task, address = self._queue.popleft()
            try:
                self._dial(task, address)
            except OSError as error:
                self._failures[task] = error.strerror or str(error)
        if not self._calls:
            self._timer.cancel()
            self._done(self._failures)

    def _dial(self, task: str, address: str) -> None:
        family, kind, _, _, there = socket.getaddrinfo(
            host_of(address), port_of(address), type=socket.SOCK_STREAM
        )[0]
        call = socket.socket(family, kind)
        call.setblocking(False)
        call.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
        if (code := call.connect_ex(there)) not in (0, errno.EINPROGRESS):
            call.close()
            raise OSError(code, os.strerror(code))
        self._calls[call] = task
        self._loop.on_readable(call.fileno(), partial(self._hear, call))

    def _hear(self, call: socket.socket) -> None:
        try:
            right = call.recv(256) == _word(self._password, self._calls[call])
            self._hang_up(call, "" if right else "something else answers there")
        except BlockingIOError:
            return
        except OSError as error:
            self._hang_up(call, error.strerror or str(error))
        self._go_on()

    def _hang_up(self, call: socket.socket, failure: str) -> None:
        task = self._calls.pop(call)
        if failure:
            self._failures[task] = failure
        self._loop.on_readable(call.fileno(), None)
        call.close()

    def _give_up(self, seconds: float) -> None:
        for call in list(self._calls):
            self._hang_up(call, f"no answer in {seconds:.0f} s")
        self._done(self._failures)


def _word(password: str, task: str) -> bytes:
    return f"{password} {task}".encode()
