"""Time and memory to N ready servers: forked after one import, or each in a fresh interpreter."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import psutil

from tfcluster.bench import arguments, defaults, fresh_server, memory
from tfcluster.bench.arguments import Values
from tfcluster.bench.payload import difference
from tfcluster.bench.result import Case, Metric, Result
from tfcluster.bench.testbed import OnProgress, Testbed
from tfcluster.client.cluster import Cluster
from tfcluster.client.launching import SpecSource, launch
from tfcluster.errors import ClusterTimeout, LaunchError, SpecError

if TYPE_CHECKING:
    from tfcluster.task.handle import Task

TIME = Metric("time", "s", "lower")
MEMORY = Metric("memory", "B", "lower")

_POLL_SECONDS = 0.02

_Startup = tuple[float, int, list[int]]
"""Seconds, bytes, and each server's answer."""


def startup(
    *,
    servers: Values = defaults.STARTUP_SERVERS,
    repeats: int = defaults.STARTUP_REPEATS,
    spec: SpecSource = None,
    progress: OnProgress | None = None,
) -> Result:
    """Seconds until all servers answer and their summed PSS, beside one `import tensorflow`."""
    bed = Testbed("startup", repeats=repeats, spec=spec, progress=progress)
    if bed.backend != "local":
        raise SpecError(
            f"startup measures processes on this host, and the spec has backend: {bed.backend}. "
            "Run it on one of those hosts, with a local spec or none."
        )
    counts, repeats = arguments.counts("servers", servers), bed.durations.repeats
    data = (counts[-1] - 1) * memory.INTERPRETER_BYTES
    memory.require(f"A start of {counts[-1]:,} fresh servers", data, tasks=0)
    ways = {"forked": _forked, "fresh": _fresh}
    bed.expect(repeats * (1 + len(counts) * len(ways)))
    _import_seconds()  # the warm-up: TensorFlow's files are in the page cache from here on
    imports = []
    trials: dict[tuple[int, str], list[_Startup]] = {(n, name): [] for n in counts for name in ways}
    # Interleaved, so that a change in the machine's load hits all contenders.
    for _ in range(repeats):
        bed.begin({}, "import")
        imports.append(_import_seconds())
        for (count, name), found in trials.items():
            bed.begin({"servers": count}, name)
            found.append(ways[name](bed.layout({"ps": count})))
            squares = [(index + 2) ** 2 for index in range(count)]
            bed.verify({"servers": count}, name, difference(found[-1][2], squares))
    for (count, name), found in trials.items():
        case: Case = {"servers": count}
        bed.add(case, name, TIME, [trial[0] for trial in found])
        bed.add(case, name, MEMORY, [trial[1] for trial in found])
    bed.add({}, "import", TIME, imports)
    result = bed.result(servers=counts)
    unused = ("seconds", "warmup")
    return replace(result, settings={k: v for k, v in result.settings.items() if k not in unused})


def _import_seconds() -> float:
    # Without the interpreter's slow exit, which the servers' times do not include either.
    command = [sys.executable, "-c", "import os, tensorflow; os._exit(0)"]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=os.sep)
    if done.returncode:
        raise LaunchError(f"TensorFlow cannot be imported:\n{done.stderr[-2000:]}")
    return time.perf_counter() - start


def _forked(layout: dict[str, Any]) -> _Startup:
    start = time.perf_counter()
    with launch(layout, echo=False) as cluster:
        seconds = time.perf_counter() - start
        ancestors = psutil.Process(cluster["ps:0"].pid).parents()
        watchdog = next(process for process in ancestors if process.ppid() == os.getpid())
        pss = _pss([watchdog, *watchdog.children(recursive=True)])
        return seconds, pss, cluster.run(_square, on="ps")


def _square(task: "Task") -> int:
    return fresh_server.square_on(task.server, task.index)


def _fresh(layout: dict[str, Any]) -> _Startup:
    """These too run under the launcher, which confines and ends them. Its memory is not counted."""
    layout["jobs"]["ps"]["command"] = ["python", "-m", fresh_server.__name__]
    start = time.perf_counter()
    with launch({**layout, "malloc": "system"}, echo=False) as cluster:
        _await_lines(cluster, fresh_server.READY)
        seconds = time.perf_counter() - start
        processes = [psutil.Process(task.pid) for task in cluster]
        pss = _pss(processes)
        for process in processes:
            process.send_signal(fresh_server.CHECK_SIGNAL)
        answers = _await_lines(cluster, rf"{fresh_server.ANSWER} (-?\d+)\.")
    return seconds, pss, [int(answer) for answer in answers]


def _await_lines(cluster: Cluster, pattern: str) -> list[str]:
    """What matches in each task's log. The `start` timeout is for each server, not for all."""
    timeout = cluster.spec.timeouts.start * len(cluster.spec.tasks)
    deadline, found = time.monotonic() + timeout, []
    for task in cluster:
        while not (matches := re.findall(pattern, task.logs())):
            if cluster.closed:
                cluster.wait()  # raises the cause
                raise LaunchError(f"{task.name} ended early:\n{task.logs()[-2000:]}")
            if time.monotonic() > deadline:
                raise ClusterTimeout(f"{task.name} did not answer in {timeout:g} s.")
            time.sleep(_POLL_SECONDS)
        found.append(matches[0])
    return found


def _pss(processes: Iterable[psutil.Process]) -> int:
    return sum(process.memory_full_info().pss for process in processes)
