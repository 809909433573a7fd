"""What Linux tells of the processes that it kills for lack of memory. Elsewhere, nothing."""

import re
import signal
from pathlib import Path

from tfcluster.system import cgroups

HOST_COUNTER = Path("/proc/vmstat")


def nearest_counter() -> Path:
    """That of this process's control group if it has one, which leaves out other people's jobs."""
    names = "memory.oom_control", "memory.events"  # in version 1, and in version 2
    files = (folder / name for folder in cgroups.folders("memory") for name in names)
    return next((file for file in files if count_kills(file) is not None), HOST_COUNTER)


def count_kills(counter: Path) -> int | None:
    try:
        found = re.search(r"(?m)^oom_kill (\d+)$", counter.read_text())
    except OSError:
        return None
    return int(found[1]) if found else None


def may_have_got_sigkill(pid: int) -> bool:
    """SIGKILL shows as pending while a process dies. One that is gone may have got it too."""
    try:
        found = re.search(rb"(?m)^ShdPnd:\s*(\w+)$", Path(f"/proc/{pid}/status").read_bytes())
    except OSError:
        return True
    return bool(found and int(found[1], 16) >> (signal.SIGKILL - 1) & 1)
