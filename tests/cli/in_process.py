"""Runs `tfcluster` in the test's own process, for the commands that start no cluster.

A new interpreter costs half a second, most of it to import what reads a spec.
"""

import contextlib
import io
import signal
import sys
from unittest import mock

import pytest

from tfcluster.cli import main


def run_command(*args):
    """Returns the exit status, and stdout and stderr as one screen would show them."""
    screen = io.StringIO()
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGUSR1, signal.SIGUSR2):  # which `main` handles
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.enter_context(mock.patch.object(sys, "argv", ["tfcluster", *args]))
        stack.enter_context(contextlib.redirect_stdout(screen))
        stack.enter_context(contextlib.redirect_stderr(screen))
        ended = stack.enter_context(pytest.raises(SystemExit))
        main()
    return ended.value.code or 0, screen.getvalue()


def output_of(*args, code=0):
    """The screen of a command that must end with this exit status."""
    status, screen = run_command(*args)
    assert status == code, screen
    return screen
