"""How start-up, barriers and the launcher's own cost grow with the number of hosts.

The launcher, its ssh back end, the agents and the tasks are the real ones. `ssh` is a stand-in that
runs its command here, with a process table of its own as a host would have. All of it is in a
network namespace that leads nowhere, in which every address of a subnet is local.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.figure import Figure, interleaved, ratio
from benchmarks.peer import Peers
from tfcluster.system.processes import cpu_seconds

_COUNTS = (4, 8, 16, 32, 64)
_TASKS_PER_HOST = 4
_ROUNDS = 500
_SUBNET = "192.0.2"  # reserved for documentation
_NETWORK = f'ip link set lo up && ip address add {_SUBNET}.0/24 dev lo && exec "$@"'
_ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", _NETWORK, "sh"]
_SSH = """#!/bin/sh
: > called
[ "$1" = -G ] && exit
for command; do :; done
exec unshare --pid --mount-proc --kill-child sh -c "$command"
"""
_TASK = f"""
import statistics, time, tfcluster
task = tfcluster.current_task()
barrier, times = task.barrier("all"), []
barrier.wait()
if task.is_chief:
    print("up")
for _ in range({_ROUNDS}):
    began = time.perf_counter()
    barrier.wait()
    times.append(time.perf_counter() - began)
if task.is_chief:
    print(statistics.median(times))
"""


def hosts(peers: Peers) -> Iterator[Figure]:
    found = {count: interleaved(3, partial(_measure, count)) for count in _COUNTS}
    for count, own in found.items():
        detail = (
            f"barrier {own['barrier'] * 1e3:.2f} ms; launcher {own['start cpu']:.2f} s of CPU to "
            f"start, {own['barrier cpu'] * 1e3:.2f} ms a barrier, {own['memory'] / 1e6:.1f} MB"
        )
        yield Figure(f"start-up of {count} hosts", own["start"], "s", detail)

    few, many = _COUNTS[0], _COUNTS[-1]
    for name in ("start", "barrier"):
        per_host = (found[count][name] / count * 1e3 for count in (many, few))
        yield ratio(f"{name} time per host, of {many} / of {few}", *per_host, "ms", at_most=1)
    for name, label, scale, unit in [
        ("start cpu", "CPU to start", 1e3, "ms"),
        ("barrier cpu", "CPU for a barrier", 1e6, "us"),
        ("memory", "memory", 1e-3, "kB"),
    ]:
        slope = (found[many][name] - found[few][name]) / (many - few)
        yield Figure(f"launcher's {label}, for each further host", slope * scale, unit)


def _measure(count: int) -> dict[str, float]:
    """Start-up lasts from the command until every task has passed a first barrier."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "ssh").write_text(_SSH)
        (folder / "ssh").chmod(0o755)
        (folder / "task.py").write_text(_TASK)
        (folder / "spec.yaml").write_text(json.dumps(_spec(count)))
        began = time.perf_counter()
        with psutil.Popen(
            [*_ISOLATED, sys.executable, "-m", "tfcluster", "run", "spec.yaml"],
            cwd=folder,
            env={**os.environ, "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as launcher:
            while not (folder / "called").exists() and launcher.poll() is None:
                time.sleep(0.002)
            # The launcher's imports are left out, since they vary by more than many hosts cost.
            imports_cpu = cpu_seconds([launcher])
            launcher.stdout.readline()
            start, up_cpu = time.perf_counter() - began, cpu_seconds([launcher])
            memory = launcher.memory_info().rss
            median = launcher.stdout.readline()
            barrier_cpu = (cpu_seconds([launcher]) - up_cpu) / _ROUNDS
            _, errors = launcher.communicate()
            if launcher.wait():
                raise RuntimeError(f"The run on {count} hosts failed:\n{errors}")
    return {
        "start": start,
        "barrier": float(median.split()[-1]),
        "start cpu": up_cpu - imports_cpu,
        "barrier cpu": barrier_cpu,
        "memory": memory,
    }


def _spec(count: int) -> dict[str, object]:
    return {
        "jobs": {"worker": {"replicas": count * _TASKS_PER_HOST, "command": "python task.py"}},
        "backend": "ssh",
        "hosts": [f"{_SUBNET}.{number + 1}" for number in range(count)],
        "ssh": {"address": "{host}"},
        # Every host shares this machine's cores.
        "timeouts": {"start": "10m", "heartbeat": "10m"},
    }
