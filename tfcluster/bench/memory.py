"""How much memory is free, and how much a process takes at its peak."""

import contextlib
import re
import threading
from pathlib import Path

import psutil

from tfcluster.bench.units import readable
from tfcluster.errors import SpecError
from tfcluster.system import cgroups

INTERPRETER_BYTES = 250_000_000
"""The private memory of a Python that has imported TensorFlow."""

TASK_BYTES = 50_000_000
"""The same for a forked task with a server."""

_SAMPLE_SECONDS = 0.005


def available() -> int:
    """The least of what the host and this process's control groups can still give."""
    room = [psutil.virtual_memory().available]
    for folder, limit, usage, cache in _control_groups():
        with contextlib.suppress(OSError, ValueError):  # no such controller, or no limit
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            used = int((folder / usage).read_text()) - int(stat.get(cache, 0))
            room.append(int((folder / limit).read_text()) - used)
    return max(0, min(room))


def require(what: str, data: int, tasks: int) -> None:
    """Refuses a case with `data` bytes in `tasks` forked tasks, unless it fits."""
    needed, free = data + tasks * TASK_BYTES + INTERPRETER_BYTES, available()
    if needed > free:
        raise SpecError(
            f"{what} needs about {readable(needed, 'B')} of memory, and {readable(free, 'B')} is "
            "available. Choose a smaller size or fewer tasks."
        )


class Peak:
    """This process's highest resident memory above the present, with shared-memory segments."""

    def __init__(self) -> None:
        self._sampled = 0
        self._stopped = threading.Event()
        try:
            Path("/proc/self/clear_refs").write_text("5")  # resets the kernel's high-water mark
            self._marked = True
        except OSError:
            self._marked = False
            threading.Thread(target=self._sample, daemon=True).start()
        self._idle, self._idle_code = psutil.Process().memory_info().rss, _status("RssFile")

    def stop(self) -> int:
        self._stopped.set()
        return self.so_far()

    def so_far(self) -> int:
        peak = _status("VmHWM") if self._marked else self._sampled
        # A forked task maps TensorFlow's code page by page as it runs, which takes no new memory.
        return max(0, peak - self._idle - max(0, _status("RssFile") - self._idle_code))

    def _sample(self) -> None:
        process = psutil.Process()
        while not self._stopped.wait(_SAMPLE_SECONDS):
            self._sampled = max(self._sampled, process.memory_info().rss)


def _status(name: str) -> int:
    with contextlib.suppress(OSError):
        if match := re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(match[1]) * 1024
    return 0


def _control_groups() -> list[tuple[Path, str, str, str]]:
    """Each folder that may limit us, and its names for the limit, the usage and the cache."""
    versions = [
        ("memory.max", "memory.current", "inactive_file"),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ]
    return [(folder, *names) for folder in cgroups.folders("memory") for names in versions]
