"""The calls that only Linux has. Elsewhere each does nothing, or says that it cannot."""

import ctypes
import errno
import os
import signal
import socket
import struct
import sys

LINUX = sys.platform == "linux"

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SYS_PIDFD_OPEN = 434  # system calls this recent have one number on every architecture
_SYS_PIDFD_GETFD = 438
_libc = ctypes.CDLL(None, use_errno=True) if LINUX else None


def adopt_orphans() -> None:
    """Makes descendants whose parent dies our children, so that not even a daemon gets away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int) -> None:
    """Has the kernel kill this process when its parent ends, however that happens."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def open_process(pid: int) -> int:
    """Returns a descriptor that becomes readable when the process ends, or raises OSError."""
    return _syscall(_SYS_PIDFD_OPEN, pid, 0)


def copy_descriptor(pid: int, fd: int) -> int:
    """Duplicates a descriptor of a process that we may trace, or raises OSError."""
    if pid == os.getpid():
        return os.dup(fd)
    process = open_process(pid)
    try:
        return _syscall(_SYS_PIDFD_GETFD, process, fd, 0)
    finally:
        os.close(process)


def is_own_user(connection: socket.socket) -> bool:
    """Whether the other end is our user or root. An abstract socket has no file permissions."""
    if not LINUX:
        return True
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("iII", credentials)[1] in (os.geteuid(), 0)


def network_identity() -> str:
    """Equal for two processes that share a loopback device."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


def _prctl(option: int, value: int) -> None:
    if _libc:
        _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _syscall(*arguments: int) -> int:
    if not _libc:
        raise OSError(errno.ENOSYS, "this needs Linux")
    result: int = _libc.syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
