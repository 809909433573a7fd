"""Lets the agent see into a Python process: its stacks on request, and the exception that ends it.

This file is loaded into whatever Python a command starts, before the user's code. So it imports
nothing of tfcluster, writes its two messages by hand, and never raises.
"""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import signal
import socket
import struct
import sys
from types import TracebackType

_connections: list[socket.socket] = []  # faulthandler keeps only the descriptor's number


def install() -> None:
    with contextlib.suppress(Exception):
        connection = _send(["Hello", os.environ["TFCLUSTER_TASK"], os.getpid(), "probe"])
        # SIGURG is ignored by default, so it cannot harm a process that has lost this handler.
        # faulthandler works without the GIL, and so also while TensorFlow blocks.
        faulthandler.register(signal.SIGURG, connection.fileno(), all_threads=True)
        while _connections:
            _connections.pop().close()
        _connections.append(connection)
        faulthandler.enable(2, all_threads=False)


def report_uncaught_exceptions() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        previous(kind, error, trace)
        if sys._getframe().f_back is None:  # else someone only borrowed the hook to print
            report(error)

    sys.excepthook = hook


def report(error: BaseException) -> None:
    """Tells at once, since TensorFlow can take seconds to exit, or hang while it does."""
    with contextlib.suppress(Exception):
        _send(["Raised", os.environ["TFCLUSTER_TASK"], os.getpid(), describe(error)]).close()


def describe(error: BaseException) -> str:
    """Its traceback, in a size that a message can hold."""
    import traceback

    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    return text if len(text) < 100_000 else text[:50_000] + "\n[...]\n" + text[-50_000:]


def _send(message: list[object]) -> socket.socket:
    name = os.environ["TFCLUSTER_AGENT"]
    header = json.dumps(message).encode()
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect("\0" + name[1:] if name.startswith("@") else name)
        connection.sendall(struct.pack("!II", len(header), 0) + header)
    except OSError:
        connection.close()
        raise
    return connection
