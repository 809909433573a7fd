"""The control groups that limit this process. Without Linux there are none."""

from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
OWN = Path("/proc/self/cgroup")


def folders(controller: str) -> Iterator[Path]:
    """Of its own group and each above it, in both versions. A container may lack some."""
    try:
        lines = OWN.read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):  # version 2 names none
            own = Path(path.lstrip("/"))
            yield from (ROOT / controllers / group for group in (own, *own.parents))
