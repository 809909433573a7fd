"""pdb for a task, with its prompt on a terminal somewhere else.

Like the probe that loads it, it runs in whatever Python a command starts, and imports nothing of
tfcluster. Each stop has a connection of its own, so the agent notices if the task dies in it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import pdb
import struct
import sys
import sysconfig
from types import FrameType, TracebackType
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_LIBRARIES = (_PACKAGE + os.sep, "<frozen", sysconfig.get_path("stdlib"))


class _PdbStream:
    """pdb's stdin and stdout."""

    encoding = "utf-8"

    def __init__(self, probe: Any) -> None:
        self._probe, self._task = probe, os.environ["TFCLUSTER_TASK"]
        self._socket: Any = None
        self._stop = ""
        self._unsent: list[str] = []

    def open(self, reason: str) -> None:
        self._stop = os.urandom(8).hex()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        with contextlib.suppress(OSError):
            self._socket = self._probe.send(["DebuggerStopped", self._task, self._stop, reason])

    def close(self, how: str) -> None:
        self._send_output(wants_input=False)
        if self._socket:
            with contextlib.suppress(OSError), self._socket:
                resumed = ["DebuggerResumed", self._task, self._stop, how]
                self._socket.sendall(self._probe.frame(resumed))
        self._socket = None

    def write(self, text: str) -> int:
        self._unsent.append(text)
        return len(text)

    def flush(self) -> None:
        """What pdb prints is sent with its next prompt."""

    def isatty(self) -> bool:
        return False

    def readline(self) -> str:
        self._send_output(wants_input=True)
        try:
            header, data = struct.unpack("!II", self._receive(8))
            return self._receive(header + data)[header:].decode(errors="replace")
        except (OSError, AttributeError, struct.error):
            return ""

    def _receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size and (more := self._socket.recv(size - len(data))):
            data += more
        return data

    def _send_output(self, wants_input: bool) -> None:
        data, self._unsent = "".join(self._unsent).encode(errors="replace"), []
        if self._socket and (data or wants_input):
            with contextlib.suppress(OSError):
                output = ["DebuggerOutput", self._task, self._stop, wants_input]
                self._socket.sendall(self._probe.frame(output, data))


class _Debugger(pdb.Pdb):
    def __init__(self, probe: Any, reason: str, can_step: bool = True) -> None:
        self._stream = _PdbStream(probe)
        stream: Any = self._stream
        super().__init__(stdin=stream, stdout=stream, nosigint=True)
        self.prompt = f"{os.environ['TFCLUSTER_TASK']} (Pdb) "
        self.how = "free"
        self._reason, self._can_step = reason, can_step

    def interaction(self, frame: Any, traceback: Any) -> None:
        self._stream.open(self._reason)
        self.how = "step" if self._can_step else "free"
        try:
            super().interaction(frame, traceback)
        finally:
            self._stream.close(self.how)

    def set_continue(self) -> None:
        self.how = "armed" if self.breaks and self._can_step else "free"
        if self._can_step:
            super().set_continue()

    def set_quit(self) -> None:
        self.how = "free"
        super().set_quit()

    def do_EOF(self, arg: str) -> bool:
        """Leave the debugger, and let the task go on."""
        self.clear_all_breaks()
        self.set_continue()
        return True

    def do_quit(self, arg: str) -> bool | None:
        """End the task at a breakpoint(). After `tfcluster debug`, let it go on."""
        if self._reason != "breakpoint":  # inspecting a long job must not end it by accident
            return self.do_EOF(arg)
        self.set_quit()
        return True

    def do_run(self, arg: str) -> None:
        """Not available in a task."""
        self.error("A task has no such command. For a variable of that name, use `p`.")

    do_q = do_exit = do_quit
    do_restart = do_interact = do_run  # one would end the task, and the other read its empty stdin


def at_breakpoint(probe: Any, frame: FrameType) -> None:
    _Debugger(probe, "breakpoint").set_trace(frame)


def post_mortem(probe: Any, trace: TracebackType) -> None:
    debugger = _Debugger(probe, "exception", can_step=False)
    debugger.reset()
    debugger.interaction(None, trace)


def attach(probe: Any, frame: FrameType) -> None:
    """Called in a signal handler. It stops at once, since the next line may be a long time off."""
    frame, debugger = _user_frame(frame), _Debugger(probe, "attached")
    debugger.set_trace(frame)
    sys.settrace(None)
    debugger.interaction(frame, None)
    if sys.version_info < (3, 13):  # which otherwise happens only after a trace function
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    if debugger.how != "free":
        sys.settrace(debugger.trace_dispatch)


def attach_read_only(probe: Any, frame: FrameType) -> None:
    """Called in another thread, when the main thread is blocked in native code."""
    debugger = _Debugger(probe, "attached", can_step=False)
    debugger.reset()
    debugger.message(
        f"It is blocked in native code, below {frame.f_code.co_name}(). You can look, but not "
        "step, and it goes on if that call returns."
    )
    debugger.interaction(_user_frame(frame), None)


def _user_frame(innermost: FrameType) -> FrameType:
    frame: FrameType | None = innermost
    while frame and _is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame or innermost


def _is_library(path: str) -> bool:
    return path.startswith(_LIBRARIES) or "/site-packages/" in path or "/dist-packages/" in path
