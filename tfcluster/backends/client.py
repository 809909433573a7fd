"""A local program such as ssh, srun or scontrol, which runs beside the event loop."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable

from tfcluster.system.event_loop import EventLoop

KEPT_OUTPUT = 1 << 14


class ClientProcess:
    """`socket` is its stdin and stdout."""

    def __init__(self, loop: EventLoop, argv: list[str], environ: dict[str, str]) -> None:
        self._loop = loop
        self.login_output = b""
        """What it printed before the agent's greeting, such as a login's messages."""
        self._errors = b""
        self._signalled = False
        self.socket, theirs = socket.socketpair()
        self._stderr, stderr = os.pipe()
        try:
            # With no terminal of its own, it can neither prompt nor be hit by Ctrl-C.
            self.process = subprocess.Popen(
                argv,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=stderr,
                env=environ,
                start_new_session=True,
            )
        except OSError:
            self.socket.close()
            os.close(self._stderr)
            raise
        finally:
            theirs.close()
            os.close(stderr)
        os.set_blocking(self._stderr, False)
        loop.on_readable(self._stderr, self._read_errors)

    @property
    def errors(self) -> str:
        self._read_errors()
        return self._errors.decode(errors="replace")

    @property
    def failed_by_itself(self) -> bool:
        return bool(self.process.returncode) and not self._signalled

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)  # a fork of ours may hold a copy

    def wait(self, until: float) -> None:
        """Waits for its exit, and discards its output meanwhile so that it cannot block."""
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            while (left := until - time.monotonic()) > 0:
                self.socket.settimeout(left)
                if not self.socket.recv(1 << 16):
                    break
            self.process.wait(max(0, until - time.monotonic()))

    def signal(self, number: int) -> None:
        if self.process.returncode is None:  # not reaped, so the number is still its own
            self._signalled = True
            with contextlib.suppress(OSError):
                os.killpg(self.process.pid, number)  # with a ProxyCommand, if there is one

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        self.process.wait()
        for fd in (self._stderr, self.socket.fileno()):
            self._loop.on_readable(fd, None)
        os.close(self._stderr)
        self.socket.close()

    def _read_errors(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._stderr, 1 << 16):
                self._errors = (self._errors + data)[-KEPT_OUTPUT:]
            else:
                self._loop.on_readable(self._stderr, None)


class Queries:
    """Runs short commands for their output."""

    def __init__(self, loop: EventLoop, environ: dict[str, str]) -> None:
        self._loop, self._environ = loop, environ
        self._running: set[ClientProcess] = set()

    def ask(self, argv: list[str], timeout: float, then: Callable[[str], None]) -> None:
        """Calls `then` later with the output, or with nothing if it takes too long."""
        try:
            client = ClientProcess(self._loop, argv, self._environ)
        except OSError:
            self._loop.later(0, lambda: then(""))
            return
        output = bytearray()

        def read() -> None:
            with contextlib.suppress(OSError):
                if data := client.socket.recv(1 << 16):
                    output.extend(data)
                    return
            finish(output.decode(errors="replace"))

        def finish(text: str) -> None:
            timer.cancel()
            self._running.remove(client)
            client.close()
            then(text)

        client.hang_up()
        self._running.add(client)
        self._loop.on_readable(client.socket.fileno(), read)
        timer = self._loop.later(timeout, lambda: finish(""))

    def close(self) -> None:
        """For when the loop has stopped."""
        while self._running:
            self._running.pop().close()
