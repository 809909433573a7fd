"""The probe lets the agent inspect a Python process of a task.

It keeps a connection to the agent, and a thread that serves two commands on it: b"s" dumps the
stacks, and b"b" attaches the debugger. It also reports the exception that ends the process.

This file is loaded into whatever Python a command starts, before the user's code. So it imports
nothing of tfcluster, writes its messages by hand, and never raises.
"""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import functools
import importlib.util
import json
import os
import signal
import socket
import struct
import sys
import time
from types import FrameType, TracebackType
from typing import Any

_ATTACH_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR1 + 1) - 1
_ATTACH_TIMEOUT = 2.0
_MOST_FRAMES = 200

_connections: list[socket.socket] = []  # faulthandler keeps only the descriptor's number
_attach_request: set[None] = set()  # the thread that pops its one item shows the prompt


def install() -> None:
    with contextlib.suppress(Exception):
        if "_tfcluster_temporary_files" not in sys.modules:  # as it is in a fork server's child
            _load("temporary_files").install()
    with contextlib.suppress(Exception):
        task = os.environ["TFCLUSTER_TASK"]
        connection = send(["Hello", task, os.getpid(), "probe"])
        # SIGURG is ignored by default, so it cannot harm a process that has lost this handler.
        # faulthandler works without the GIL, and so also while native code holds that.
        faulthandler.register(signal.SIGURG, connection.fileno(), all_threads=True)
        while _connections:
            _connections.pop().close()
        _connections.append(connection)
        faulthandler.enable(2, all_threads=False)
        if task:  # and not a fork server, which must have no threads
            signal.signal(_ATTACH_SIGNAL, _on_attach_signal)
            if "PYTHONBREAKPOINT" not in os.environ:
                sys.breakpointhook = _on_breakpoint
            _start_masked_thread(_serve, connection, _thread.get_ident())
            if os.environ.get("TFCLUSTER_TRACE"):
                _start_recording(task)


def report_uncaught_exceptions() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(kind, error, trace)
        if sys._getframe().f_back is None:  # else the program called the hook itself, only to print
            report(error)

    sys.excepthook = hook


def report(error: BaseException) -> None:
    """Tells the agent at once, since TensorFlow can take seconds to exit, or hang while it does."""
    with contextlib.suppress(Exception):
        wanted = os.environ.get("TFCLUSTER_PDB") and type(error).__name__ != "BdbQuit"
        if wanted and isinstance(error, Exception) and error.__traceback__:
            _debugger().post_mortem(sys.modules[__name__], error.__traceback__)
    with contextlib.suppress(Exception):
        send(["Raised", os.environ["TFCLUSTER_TASK"], os.getpid(), describe(error)]).close()


def describe(error: BaseException) -> str:
    """Its traceback, in a size that a message can hold."""
    import traceback

    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    return text if len(text) < 100_000 else text[:50_000] + "\n[...]\n" + text[-50_000:]


def frame(message: list[object], data: bytes = b"") -> bytes:
    header = json.dumps(message).encode()
    return struct.pack("!II", len(header), len(data)) + header + data


def send(message: list[object]) -> socket.socket:
    """Opens a connection to the agent with this message."""
    name = os.environ["TFCLUSTER_AGENT"]
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(None)  # whatever default the user's code has set
        connection.connect("\0" + name[1:] if name.startswith("@") else name)
        connection.sendall(frame(message))
    except OSError:
        connection.close()
        raise
    return connection


def _start_recording(task: str) -> None:
    """The one case in which a script gets tfcluster imported without asking for it."""
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    try:
        importlib.import_module("tfcluster.task.recording").start()
    except Exception as error:
        send(["Notice", f"{task} cannot be traced under {sys.executable}: {error!r}"]).close()
    finally:
        del sys.path[0]


def _start_masked_thread(function: Any, *args: object) -> None:
    """Starts a thread that `threading` does not list, with all signals blocked.

    A signal that this thread caught would not wake the main thread.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(function, args)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _serve(connection: socket.socket, main: int) -> None:
    with contextlib.suppress(Exception):
        while command := connection.recv(1):
            if command == b"s":
                connection.sendall(_stacks(main).encode(errors="replace"))
            else:
                _start_masked_thread(_attach_debugger, main)


def _stacks(main: int) -> str:
    """In the form of faulthandler, which itself gives up after 100 threads."""
    dumps: dict[str, None] = {}
    threads = sys.modules["threading"].enumerate() if "threading" in sys.modules else []
    ours = {thread.ident for thread in threads if thread.name.startswith("tfcluster")}
    tops = sys._current_frames()
    for ident in sorted(tops.keys() - ours, key=lambda ident: ident == main):
        lines = ["Thread 0x\n"]
        frame: FrameType | None = tops[ident]
        while frame and len(lines) < _MOST_FRAMES:
            code = frame.f_code
            lines.append(f'  File "{code.co_filename}", line {frame.f_lineno} in {code.co_name}\n')
            frame = frame.f_back
        dumps["".join(lines)] = None
    return "".join(dumps)


def _attach_debugger(main: int) -> None:
    """Signals the main thread to stop. If it does not in time, the prompt opens in this thread."""
    with contextlib.suppress(Exception):
        debugger = _debugger()  # here, since the main thread may be in the middle of an import
        _attach_request.add(None)
        if signal.getsignal(_ATTACH_SIGNAL) is _on_attach_signal:
            signal.pthread_kill(main, _ATTACH_SIGNAL)
            time.sleep(_ATTACH_TIMEOUT)
        _attach_request.pop()
        debugger.attach_read_only(sys.modules[__name__], sys._current_frames()[main])


def _on_attach_signal(number: int, interrupted: FrameType | None) -> None:
    try:
        _attach_request.pop()
    except KeyError:
        return
    # Nothing may follow this, or a step would stop in it.
    _debugger().attach(sys.modules[__name__], interrupted)


def _on_breakpoint(*args: object, **kwargs: object) -> None:
    _debugger().at_breakpoint(sys.modules[__name__], sys._getframe(1))


@functools.lru_cache(maxsize=1)
def _debugger() -> Any:
    return _load("debugger")


def _load(name: str) -> Any:
    """A file beside this one."""
    path = os.path.join(os.path.dirname(__file__), f"{name}.py")
    spec = importlib.util.spec_from_file_location(f"_tfcluster_{name}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
