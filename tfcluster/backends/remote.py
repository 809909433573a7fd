"""Agents on other hosts, each behind a local client such as ssh whose stdio is its lifeline."""

import contextlib
import os
import random
import secrets
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

from tfcluster.protocol.greeting import Greeting, find_greeting, own_greeting
from tfcluster.protocol.loop import Loop

# The empty entry is the home folder, where a clone named tfcluster would hide the real one.
BOOT = (
    "import sys; sys.path[:] = filter(None, sys.path); import tfcluster.agent.remote as a; a.main()"
)

_AT_ONCE = 64  # handshakes: more would only make each of them slower
_TRIES = 6
_KEPT_OUTPUT = 1 << 14
_QUOTED_LINES = 4
_EXIT_PATIENCE = 5.0


class Way(Protocol):
    """How one back end reaches a host."""

    name: str
    """The spec's key for its options."""
    python: str
    placement: dict[str, str]
    environ: dict[str, str]
    """Of the local client."""

    def command(self, host: str, *args: str) -> list[str]:
        """Runs `python -c BOOT ARGS` on the host."""

    def diagnose(self, host: str, output: str) -> str | None:
        """What went wrong and the cure, if the client's output shows a failure of its own."""

    def is_busy(self, output: str) -> bool:
        """Whether the failure is one that a second try may not have."""

    def interruption(self) -> str | None:
        """See `Agents`."""


class _Client:
    def __init__(self, loop: Loop, argv: list[str], environ: dict[str, str]) -> None:
        self._loop = loop
        self.chatter = b""
        """What came before the greeting."""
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
        """Until its output ends, which goes nowhere now but must not block it."""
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
                self._errors = (self._errors + data)[-_KEPT_OUTPUT:]
            else:
                self._loop.on_readable(self._stderr, None)


class RemoteAgents:
    is_remote = True

    def __init__(self, way: Way, silence: float) -> None:
        self.placement, self.silence = way.placement, silence
        self._way = way
        self._queue = deque((host, 1) for host in dict.fromkeys(way.placement.values()))
        self._clients: dict[str, _Client] = {}
        self._connecting: set[str] = set()
        self._tokens: dict[str, str] = {}
        self._greeted: set[str] = set()

    def start(
        self,
        loop: Loop,
        on_up: Callable[[str, int, int], None],
        on_failure: Callable[[str, str], None],
        warn: Callable[[str], None],
    ) -> None:
        self._loop, self._on_up, self._on_failure, self._warn = loop, on_up, on_failure, warn
        self._connect_more()

    def explain_delay(self, host: str) -> str:
        client = self._clients.get(host)
        if client and client.chatter.strip():
            return (
                "The login began, and then stalled. Check that its shell's start-up files wait for "
                f"nothing.{_quoted(client.chatter.decode(errors='replace') + client.errors)}"
            )
        advice = "Check that it is up, and that its login waits for no input."
        return advice + _quoted(client.errors if client else "")

    def explain_loss(self, host: str) -> str:
        client = self._clients[host]
        client.wait(time.monotonic() + 0.2)  # for its last words
        advice = "Check whether it went down, or ran out of memory (`dmesg`)."
        return f"The connection to its agent has ended. {advice}{_quoted(client.errors)}"

    def explain_silence(self) -> str:
        return (
            f"It has been silent for {self.silence:g} s: it is down or cut off, and its tasks end "
            "themselves. Check on it. If it was only slow, raise timeouts.heartbeat."
        )

    def interruption(self) -> str | None:
        return self._way.interruption()

    def drop(self, host: str) -> None:
        self._clients[host].signal(signal.SIGTERM)

    def close(self, reusable: bool) -> None:
        clients = {host: self._clients[host] for host in self._greeted}
        self._end_clients()
        # A client that we had to signal has a host that does not answer.
        unclean = [host for host, client in clients.items() if client.failed_by_itself]
        if unclean and not self._way.interruption():
            self._sweep(unclean[:_AT_ONCE])

    def _sweep(self, hosts: list[str]) -> None:
        """If an agent and its warden were both killed, nobody there has ended the daemons."""
        for host in hosts:
            with contextlib.suppress(OSError):
                argv = self._way.command(host, self._tokens[host], "sweep")
                self._clients[host] = _Client(self._loop, argv, self._way.environ)
        self._end_clients()

    def _end_clients(self) -> None:
        for host, client in self._clients.items():
            client.hang_up()
            if host in self._connecting:
                client.signal(signal.SIGTERM)
        # An agent that hears the end stops its tasks, and only then does its client exit.
        for patience in (_EXIT_PATIENCE, 1):
            until = time.monotonic() + patience
            for client in self._clients.values():
                client.wait(until)
            for client in self._clients.values():
                client.signal(signal.SIGTERM)
        while self._clients:
            self._clients.popitem()[1].close()

    def _connect_more(self) -> None:
        while self._queue and len(self._connecting) < _AT_ONCE:
            host, attempt = self._queue.popleft()
            argv = self._way.command(host, self._tokens.setdefault(host, secrets.token_hex(12)))
            try:
                client = self._clients[host] = _Client(self._loop, argv, self._way.environ)
            except OSError as error:
                cure = "Check that it is installed here, and `ulimit -n` and `ulimit -u`."
                self._on_failure(host, f"{argv[0]} could not start: {error.strerror}. {cure}")
                return
            self._connecting.add(host)
            self._loop.on_readable(client.socket.fileno(), partial(self._listen, host, attempt))

    def _listen(self, host: str, attempt: int) -> None:
        client = self._clients[host]
        try:
            data = client.socket.recv(1 << 16)
        except OSError:
            data = b""
        greeting = find_greeting(client.chatter + data)
        client.chatter = (client.chatter + data)[-_KEPT_OUTPUT:]
        if data and not greeting:
            return
        self._loop.on_readable(client.socket.fileno(), None)
        self._connecting.remove(host)
        if greeting:
            self._greet(host, greeting, client.socket.fileno())
        else:
            self._fail(host, attempt)
        self._connect_more()

    def _greet(self, host: str, theirs: Greeting, fd: int) -> None:
        ours = own_greeting()
        if (theirs.version, theirs.build) != (ours.version, ours.build):
            self._on_failure(
                host,
                f"{self._way.python} has tfcluster {theirs.version} (build {theirs.build}), which "
                f"is different from this machine's {ours.version} (build {ours.build}). "
                f"{self._install_advice()}",
            )
            return
        if theirs.python != ours.python:
            self._warn(
                f"Some hosts have Python {theirs.python}, and this machine has {ours.python}. "
                "Commands will work, but a function that is sent there may crash its task."
            )
        self._greeted.add(host)
        self._on_up(host, fd, fd)

    def _fail(self, host: str, attempt: int) -> None:
        client = self._clients.pop(host)
        client.wait(time.monotonic() + 0.5)
        errors = client.errors
        client.close()
        if attempt < _TRIES and self._way.is_busy(errors):
            pause = random.SystemRandom().uniform(0.05, 0.1) * 2**attempt
            self._loop.later(pause, partial(self._retry, host, attempt + 1))
            return
        problem = self._way.diagnose(host, errors) or self._diagnose(
            errors, client.process.returncode
        )
        self._on_failure(host, problem + _quoted(errors or client.chatter.decode(errors="replace")))

    def _retry(self, host: str, attempt: int) -> None:
        self._queue.append((host, attempt))
        self._connect_more()

    def _diagnose(self, errors: str, code: int) -> str:
        python = self._way.python
        if "No module named 'tfcluster'" in errors:
            return f"tfcluster is not installed for {python}. {self._install_advice()}"
        if "No module named 'tfcluster." in errors:
            return f"{python} has a different tfcluster. {self._install_advice()}"
        if "Traceback (most recent" in errors:
            return f"The tfcluster of {python} does not start. {self._install_advice()}"
        if code in (126, 127) or "execve()" in errors:
            return f"{python} cannot be run. Set {self._way.name}.python to one that has tfcluster."
        return (
            f"The agent did not start (exit status {code}). Check that "
            f"`{python} -m tfcluster --version` works there."
        )

    def _install_advice(self) -> str:
        return (
            "Install the same tfcluster there as here, or set "
            f"{self._way.name}.python to an interpreter that has it."
        )


def _quoted(output: str) -> str:
    lines = [line.strip()[:300] for line in output.splitlines() if line.strip()]
    printable = ("".join(filter(str.isprintable, line)) for line in lines[-_QUOTED_LINES:])
    return "".join(f"\n    {line}" for line in printable)
