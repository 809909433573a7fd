"""Whether this host's limits leave room for a cluster of a usual size."""

import contextlib
import os
import resource
from collections.abc import Iterator

import psutil

from tfcluster.doctor.finding import Finding
from tfcluster.system import cgroups

_TASKS = 16
_FILES = 1024  # a ps spends a quarter of them on shared memory, and two on each peer
_MEMORY = 2e9  # forked, that many idle servers take 1.3 GB


def check_open_files() -> Finding:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= _FILES:
        return Finding("ok", f"A process may open {soft if soft > 0 else 'any number of'} files.")
    advice = f"Run `ulimit -n {_FILES}` or more."
    if 0 <= hard < _FILES:
        advice = f"Raise `nofile` to {_FILES} or more in limits.conf, or for the container."
    return Finding("warning", f"A process may open only {soft} files. A ps can run out.", advice)


def check_threads(per_task: int) -> Finding:
    headroom = [
        (limit - used, "Raise `TasksMax` in systemd, or the container's `--pids-limit`.")
        for limit, used in _cgroup_limits("pids", "pids.max", "pids.current")
    ]
    allowed = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if allowed != resource.RLIM_INFINITY and os.getuid() != 0:  # root is exempt from it
        everyone = [process.info for process in psutil.process_iter(["uids", "num_threads"])]
        own = [info for info in everyone if info["uids"] and info["uids"].real == os.getuid()]
        used = sum(info["num_threads"] or 1 for info in own)
        headroom.append((allowed - used, "Raise `ulimit -u`."))
    if not headroom:
        return Finding("ok", f"A task has about {per_task} threads, and no limit is set on them.")
    room, advice = min(headroom)
    tasks = max(room, 0) // per_task
    text = f"A task has about {per_task} threads, and the limit leaves room for {tasks} tasks."
    return Finding("ok", text) if tasks >= _TASKS else Finding("warning", text, advice)


def check_memory() -> Finding:
    # A cgroup's usage is mostly cache that can be reclaimed, so only its limit counts.
    limits = [
        *_cgroup_limits("memory", "memory.max", "memory.current"),
        *_cgroup_limits("memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ]
    available = min([psutil.virtual_memory().available, *(limit for limit, _ in limits)])
    text = f"{available / 1e9:.1f} GB are available."
    if available < _MEMORY:
        advice = "Free some, or raise the container's limit. With `preload: true` tasks share most."
        return Finding("warning", f"{text} The system kills a task when they run out.", advice)
    if (space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        return Finding(
            "warning",
            f"{text} But a process may reserve only {space / 1e9:.1f} GB of addresses, and "
            "TensorFlow reserves far more than it uses.",
            "Run `ulimit -v unlimited`.",
        )
    return Finding("ok", text)


def _cgroup_limits(controller: str, limit: str, usage: str) -> Iterator[tuple[int, int]]:
    """The limit and the usage of this process's cgroup and each above it, where there is one."""
    for folder in cgroups.folders(controller):
        with contextlib.suppress(OSError, ValueError):  # not there, or "max"
            yield int((folder / limit).read_text()), int((folder / usage).read_text())
