"""Signal handling that the launcher, the agents and the tasks have in common."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from tfcluster.system.linux import LINUX

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
WARNING_SIGNALS = signal.SIGUSR1, signal.SIGUSR2
"""Meant for the user's commands alone. Schedulers send them ahead of a job's end."""

_SIGSET_BYTES = 128

Handler = Callable[[int, FrameType | None], object] | signal.Handlers


def handle(numbers: Iterable[int], handler: Handler) -> dict[int, Any]:
    """Leaves an ignored signal ignored, as `nohup` expects. Returns the handlers it replaced."""
    return {
        number: signal.signal(number, handler)
        for number in numbers
        if signal.getsignal(number) != signal.SIG_IGN
    }


def outlive_warnings() -> None:
    """Slurm's `--signal=USR1@300` can go to every process of a job, and would end ours.

    A handler, unlike SIG_IGN, does not pass on to the programs that this process starts.
    """
    handle(WARNING_SIGNALS, lambda *_: None)


def reset_warning_handlers() -> None:
    """Undoes `outlive_warnings`, in a fork that goes on to run the user's script."""
    handle(WARNING_SIGNALS, signal.SIG_DFL)


def has_handler(pid: int, number: int) -> bool:
    """Whether a process catches the signal. False if it has ended.

    A bash with a trap on EXIT catches every fatal signal, only to run that trap and die. Such a
    bash is recognized by its handler for SIGVTALRM, which no script would trap.
    """
    with contextlib.suppress(OSError):
        if os.path.basename(os.readlink(f"/proc/{pid}/exe")) == "bash":
            return _catches(pid, number) and not _catches(pid, signal.SIGVTALRM)
    return _catches(pid, number)


def _catches(pid: int, number: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        for line in status:
            if line.startswith(b"SigCgt:"):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return False


@contextlib.contextmanager
def tstp_deferred() -> Iterator[int | None]:
    """Keeps TSTP pending until `tstp_allowed`. Yields a descriptor that is readable while it is.

    A handler that stops its own process can do so after the CONT that was to resume it, and then
    nobody does. A pending TSTP has no such race, since the kernel discards it at a CONT.

    Threads inherit this, so enter it before any is started. Yields None if TSTP is ignored.
    """
    if not LINUX or signal.getsignal(signal.SIGTSTP) == signal.SIG_IGN:
        yield None
        return
    libc = ctypes.CDLL(None, use_errno=True)
    only_tstp = ctypes.create_string_buffer(_SIGSET_BYTES)
    libc.sigaddset(only_tstp, signal.SIGTSTP)
    if (fd := libc.signalfd(-1, only_tstp, os.O_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        with _masked(signal.SIG_BLOCK):
            yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def tstp_allowed() -> Iterator[None]:
    """A pending TSTP stops this process on entry. Programs that start inside can be stopped too."""
    with _masked(signal.SIG_UNBLOCK):
        yield


@contextlib.contextmanager
def _masked(how: int) -> Iterator[None]:
    before = signal.pthread_sigmask(how, [signal.SIGTSTP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
