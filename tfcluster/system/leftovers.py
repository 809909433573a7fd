"""Removes the temporary files of tasks that have ended, which task/temporary_files.py lists.

The list is a folder of links, so that it outlasts the agent, for whoever cleans up after that.
"""

import contextlib
import errno
import math
import os
import stat
import tempfile
import time
from collections.abc import Collection


def folder_for(token: str) -> str:
    """The path of the list, which the first task to need it creates. Empty without a temp dir."""
    try:
        return os.path.join(tempfile.gettempdir(), f"tfcluster-leftovers-{token}")
    except OSError:
        return ""


def remove_leftovers(
    token: str, tasks: Collection[str] | None = None, seconds: float = math.inf
) -> None:
    """Without `tasks`, those of all tasks and the list itself. After `seconds` the rest stays."""
    folder, deadline = folder_for(token), time.monotonic() + seconds
    with contextlib.suppress(OSError):
        found = os.lstat(folder)
        if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
            return  # or another user could choose what we delete
        for name in os.listdir(folder):
            if tasks is None or name.rpartition(".")[0] in tasks:
                _remove_listed(os.path.join(folder, name), deadline)
        if tasks is None:
            os.rmdir(folder)


def _remove_listed(link: str, deadline: float) -> None:
    path = os.readlink(link)
    _remove(path, deadline)
    if os.path.basename(parent := os.path.dirname(path)) == "__pycache__":
        with contextlib.suppress(OSError):
            os.rmdir(parent)
    os.unlink(link)


def _remove(path: str, deadline: float) -> None:
    """Unlike shutil.rmtree it keeps a deadline, and spares what a task has left mounted."""
    rest, entered = [path], set()
    while rest:
        if time.monotonic() > deadline:
            raise TimeoutError
        path = rest.pop()
        try:
            (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)
        except OSError as error:
            if error.errno == errno.ENOTEMPTY and path not in entered:  # a mount gives EBUSY
                entered.add(path)
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)  # a task may have made it read-only
                    rest += [path, *(os.path.join(path, name) for name in os.listdir(path))]
