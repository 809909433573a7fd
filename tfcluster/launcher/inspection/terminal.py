"""A task's pdb prompt on this process's terminal."""

import os
from collections.abc import Callable

from tfcluster.protocol import messages as m
from tfcluster.system.event_loop import EventLoop

_BANNERS = {
    "breakpoint": "is at a breakpoint",
    "exception": "raised an exception. `c` or `q` lets it fail",
    "attached": "is stopped. `c`, `q` or Ctrl-D lets it go on",
}


def owns_keyboard() -> bool:
    """Whether stdin is a terminal that this process may read. A background job may not."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


class Terminal:
    """It reads stdin only while a prompt asks, and keeps lines that were typed ahead."""

    def __init__(
        self, loop: EventLoop, write: Callable[[str], None], send: Callable[[m.DebuggerInput], None]
    ) -> None:
        self._loop, self._write, self._send = loop, write, send
        self._typed = b""
        self._prompt: m.DebuggerOutput | None = None
        self._stepping: str | None = None

    def show(self, message: m.Message) -> None:
        match message:
            case m.DebuggerStopped() if message.task != self._stepping:
                banner = _BANNERS[message.reason]
                self._write(f"tfcluster: {message.task} {banner}. Timeouts are held.\n")
            case m.DebuggerOutput():
                self._write(message.data.decode(errors="replace"))
                if message.wants_input:
                    self._prompt = message
                    self._listen()
            case m.DebuggerResumed():
                if self._prompt:
                    self._write("\n")
                self._stop_listening()
                self._stepping = message.task if message.how == "step" else None

    def _listen(self) -> None:
        if b"\n" in self._typed:
            self._answer()
            return
        try:
            self._loop.on_readable(0, self._read)
        except OSError:  # a file or /dev/null, which never blocks
            self._read()

    def _read(self) -> None:
        try:
            data = os.read(0, 1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._typed += data
        if data:
            self._listen()
        else:
            self._answer()

    def _answer(self) -> None:
        line, newline, self._typed = self._typed.partition(b"\n")
        if not newline or not os.isatty(0):  # a terminal has shown it already
            self._write(line.decode(errors="replace") + "\n")
        prompt = self._prompt
        self._stop_listening()
        if prompt:
            self._send(
                m.DebuggerInput(prompt.task, prompt.stop, line + b"\n" if line or newline else b"")
            )

    def _stop_listening(self) -> None:
        self._prompt = None
        self._loop.on_readable(0, None)
