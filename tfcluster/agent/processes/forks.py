"""The agent's end of a fork server: a child that has imported TensorFlow and run no op."""

import contextlib
import os
import socket
from collections import deque
from collections.abc import Callable

from tfcluster.agent.environment.variables import PACKAGE, with_probe
from tfcluster.agent.processes.spawn import spawn
from tfcluster.protocol.messages import Exited, Fork, Message, Output, Ready, Started
from tfcluster.protocol.wire.channel import Channel
from tfcluster.system.event_loop import EventLoop

_LONGEST_IMPORT_OUTPUT = 1 << 16


class ForkServer:
    """Reports `Output`, `Started` and `Exited` for the tasks that are asked of it."""

    def __init__(
        self,
        loop: EventLoop,
        options: list[str],
        env: dict[str, str],
        report: Callable[[Message], None],
    ) -> None:
        self._loop, self._report = loop, report
        self._ready = False
        self._import_output = b""
        self._queue: deque[tuple[Fork, int]] = deque()
        self._forking: str | None = None
        # An exit is reported twice, the second time with the peak memory. This is the first report,
        # kept in case the fork server dies before the second.
        self._unreaped: Exited | None = None
        self._socket, theirs = socket.socketpair()
        self._output, output = os.pipe()
        try:
            self.process = spawn(
                ["python", *options, "-m", "tfcluster.task.fork_server", str(theirs.fileno())],
                str(PACKAGE.parent),  # finds this very tfcluster, and none of the user's modules
                with_probe(env),
                output,
                keep=[theirs.fileno()],
            )
        finally:
            theirs.close()
            os.close(output)
        os.set_blocking(self._output, False)
        loop.on_readable(self._output, self._read_import_output)
        fd = self._socket.fileno()
        self._channel = Channel(loop, fd, fd, self._on_message, on_close=lambda: None)

    @property
    def waiting(self) -> list[str]:
        """The tasks that have no process yet."""
        return [request.task for request, _ in self._queue] + list(filter(None, [self._forking]))

    def fork(self, request: Fork, output: int) -> None:
        """Takes over the descriptor `output`."""
        self._queue.append((request, output))
        self._send_next()

    def withdraw(self, task: str) -> bool:
        """Drops a request, unless the fork server has it already."""
        for entry in self._queue:
            if entry[0].task == task:
                self._queue.remove(entry)
                os.close(entry[1])
                return True
        return False

    def ended(self, code: int) -> None:
        """Fails the tasks that still wait, with what the fork server printed as their log."""
        while self._channel.read():
            pass
        self._read_import_output()
        if self._unreaped:
            self._report(self._unreaped)
        for task in self.waiting:
            note = b"tfcluster: the process that imports TensorFlow for this task has ended.\n"
            self._report(Output(task, self._import_output + note))
            self._report(Exited(task, code or 1))
            self.withdraw(task)
        self._channel.close()
        self._socket.close()
        self._loop.on_readable(self._output, None)
        os.close(self._output)

    def _on_message(self, message: Message) -> None:
        if isinstance(message, Ready):
            self._ready = True
            self._read_import_output()
        elif isinstance(message, (Started, Exited)) and message.task == self._forking:
            self._forking = None
            self._report(message)
        elif isinstance(message, Exited) and message.peak_memory is None:
            self._unreaped = message
        else:
            self._unreaped = None
            self._report(message)
        self._send_next()

    def _send_next(self) -> None:
        # One at a time, so that the socket has room for the descriptor and it cannot be read
        # together with an earlier request.
        if not self._ready or self._forking or not self._queue:
            return
        request, output = self._queue.popleft()
        self._forking = request.task
        if self._import_output:  # a fresh process would have printed this too
            self._report(Output(request.task, self._import_output))
        with contextlib.suppress(OSError):  # it has died, and `ended` will say so
            socket.send_fds(self._socket, [b"!"], [output])
        os.close(output)
        self._channel.send(request)

    def _read_import_output(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._output, _LONGEST_IMPORT_OUTPUT):
                self._import_output = (self._import_output + data)[-_LONGEST_IMPORT_OUTPUT:]
            else:
                self._loop.on_readable(self._output, None)
