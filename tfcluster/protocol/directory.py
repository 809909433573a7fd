"""Finds this user's running clusters on this machine, by the control socket of each launcher.

The socket is the only record. On Linux its name is abstract, so it ends with the launcher however
that ends, and there is no file or pid to go stale. Elsewhere it is a file in a private folder,
which is removed by whoever finds that nobody listens on it.
"""

import contextlib
import errno
import itertools
import os
import socket
import stat
import tempfile

from tfcluster.protocol.wire.blocking_channel import socket_address
from tfcluster.system import linux


def address_of(name: str) -> str:
    return _prefix() + name


def listen(wanted: str) -> tuple[str, socket.socket]:
    """Takes the name, or the first free one of NAME-2, NAME-3 and so on. Raises OSError."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        for name in itertools.chain([wanted], (f"{wanted}-{n}" for n in itertools.count(2))):
            if not linux.LINUX and (live := dial(name)):
                live.close()
                continue
            try:
                listener.bind(socket_address(address_of(name)))
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        listener.listen(socket.SOMAXCONN)
    except BaseException:
        listener.close()
        raise
    return name, listener


def stop_listening(name: str, listener: socket.socket) -> None:
    with contextlib.suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)  # a fork of ours may hold a copy
    _remove(name)
    listener.close()


def dial(name: str) -> socket.socket | None:
    """None unless a launcher of this user has that name. Anyone can bind an abstract name."""
    if "/" in name:
        return None
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(1)
        sock.connect(socket_address(address_of(name)))
        if linux.is_own_user(sock):
            return sock
    except ConnectionRefusedError:
        _remove(name)
    except (OSError, ValueError):
        pass
    sock.close()
    return None


def names() -> list[str]:
    """The names of all control sockets. `dial` may still reject one that is stale or foreign."""
    prefix = _prefix()
    if not linux.LINUX:
        return sorted(os.listdir(prefix))
    with open("/proc/net/unix", errors="surrogateescape") as table:
        paths = {line.split()[-1] for line in table if line.strip()}
    return sorted(path.removeprefix(prefix) for path in paths if path.startswith(prefix))


def _remove(name: str) -> None:
    if not linux.LINUX:
        with contextlib.suppress(OSError):
            os.unlink(address_of(name))


def _prefix() -> str:
    own = f"tfcluster-control-{os.geteuid()}/"
    if linux.LINUX:
        return f"@{own}"
    folder = os.path.join(tempfile.gettempdir(), own)
    os.makedirs(folder, 0o700, exist_ok=True)
    found = os.lstat(folder.rstrip("/"))
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise PermissionError(errno.EPERM, f"{folder} is not private to this user")
    return folder
