"""The Unix socket on which tasks reach their agent."""

import contextlib
import itertools
import os
import socket
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field

from tfcluster.protocol.messages import Hello, Message
from tfcluster.protocol.wire.acceptor import Acceptor
from tfcluster.protocol.wire.blocking_channel import socket_address
from tfcluster.protocol.wire.channel import Channel
from tfcluster.protocol.wire.framing import encode
from tfcluster.system.event_loop import EventLoop
from tfcluster.system.linux import LINUX


@dataclass(eq=False)
class TaskConnection:
    """One connection from a process of a task."""

    socket: socket.socket
    channel: Channel
    task: str = ""
    role: str = ""
    child: str = ""
    """Its process's own name, if that is not the first of the task."""
    uses_state: bool = False
    number: int = field(default_factory=itertools.count().__next__)


class TaskSocket:
    def __init__(
        self,
        loop: EventLoop,
        token: str,
        on_message: Callable[[TaskConnection, Message], None],
        on_hangup: Callable[[TaskConnection], None],
    ) -> None:
        self._loop, self._on_message, self._on_hangup = loop, on_message, on_hangup
        self._lines: set[TaskConnection] = set()
        self._residents: dict[str, TaskConnection] = {}
        # An abstract name leaves no file behind after a kill, and no path can be too long for it.
        name = f"tfcluster-{token}"
        self.name = f"@{name}" if LINUX else os.path.join(tempfile.gettempdir(), name)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(socket_address(self.name))
        if not LINUX:
            os.chmod(self.name, 0o600)
        self._listener.listen(socket.SOMAXCONN)
        self._acceptor = Acceptor(loop, self._listener, self._add)

    def send(self, task: str, message: Message) -> bool:
        """Sends to a resident task. Returns whether it is there."""
        if line := self._residents.get(task):
            line.channel.send(message)
        return line is not None

    def broadcast(self, message: Message) -> None:
        buffers = encode(message)
        for line in self._lines:
            if line.role in ("resident", "member"):
                line.channel.send_encoded(buffers)

    def hear_out(self, task: str) -> None:
        """Handles what a task said before it ended, so that its exit is not reported first."""
        self._acceptor.accept()
        for line in [line for line in self._lines if line.task in (task, "")]:
            for _ in range(64):  # bounded, since a child of the task may still be talking
                if not line.channel.read():
                    break

    def take_over(self, line: TaskConnection) -> socket.socket:
        line.channel.detach()
        self._lines.discard(line)
        return line.socket

    def hang_up(self, task: str) -> None:
        for line in [line for line in self._lines if line.task == task]:
            line.channel.close()

    def close(self) -> None:
        self._listener.close()
        if not LINUX:
            with contextlib.suppress(OSError):
                os.unlink(self.name)

    def _add(self, connection: socket.socket) -> None:
        def on_message(message: Message) -> None:
            if isinstance(message, Hello):
                line.task, line.role = message.task, message.role
                if line.role == "resident":
                    self._residents[line.task] = line
            self._on_message(line, message)

        def on_close() -> None:
            self._lines.discard(line)
            if self._residents.get(line.task) is line:
                del self._residents[line.task]
            connection.close()
            self._on_hangup(line)

        fd = connection.fileno()
        line = TaskConnection(connection, Channel(self._loop, fd, fd, on_message, on_close))
        self._lines.add(line)
