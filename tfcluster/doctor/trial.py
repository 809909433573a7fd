"""A tiny cluster, and the checks that are made on it."""

import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

import tfcluster
from tfcluster.doctor.finding import Finding
from tfcluster.errors import ClusterTimeout, TFClusterError
from tfcluster.system.linux import LINUX

if TYPE_CHECKING:
    from tfcluster.client.cluster import Cluster
    from tfcluster.task.handle import Task

_LINES_OF_A_FAILURE = 6


def launch_quietly(timeout: float, **jobs: Any) -> "Cluster":
    timeouts = {"start": timeout, "sync": timeout, "stop": 1}
    return tfcluster.launch(echo=False, timeouts=timeouts, **jobs)


def summarize_error(error: TFClusterError) -> str:
    """The headline and the end of the log, which says what went wrong, without stack frames."""
    headline, *rest = str(error).splitlines()
    if isinstance(error, ClusterTimeout):  # the rest is stacks
        return headline
    said = [line for line in rest if line.strip() and not re.match(r' *File "| {6}', line)]
    return "\n".join([headline, *said[-_LINES_OF_A_FAILURE:]])


class Trial:
    def __init__(self, timeout: float) -> None:
        self.works = False
        self.addresses: dict[str, str] = {}
        self.threads_per_task = 100  # an estimate, in case no server starts
        self._timeout = timeout
        self._cluster: Cluster | None = None

    def check_cluster(self) -> Finding:
        begun = time.monotonic()
        try:
            # Without GPUs, or the workers would take GPU memory from the jobs that are running.
            self._cluster = launch_quietly(self._timeout, ps=1, worker={"replicas": 2, "gpus": 0})
            ready = time.monotonic() - begun
            totals = self._cluster.run(_count, timeout=self._timeout)
        except TFClusterError as error:
            return Finding("problem", summarize_error(error), _advice(error))
        if totals != [2, 2]:
            return Finding(
                "problem",
                f"Two workers added 1 to a variable, and then read {totals}.",
                "Do not train with this build of TensorFlow. Install a released one.",
            )
        self.works = True
        self.addresses = {task.name: task.address for task in self._cluster}
        self.threads_per_task = max(psutil.Process(t.pid).num_threads() for t in self._cluster)
        return Finding(
            "ok", f"A ps and 2 workers were ready in {ready:.1f} s, met, and shared a variable."
        )

    def check_shared_memory(self) -> Finding:
        if not (self.works and self._cluster):
            return Finding("skipped", "It needs a cluster that works.")
        return check_segments(self._cluster, self._timeout)

    def close(self) -> None:
        if self._cluster:
            self._cluster.close()


def check_segments(cluster: "Cluster", timeout: float) -> Finding:
    try:
        (shared,) = cluster.run(_move_array, on="worker:0", timeout=timeout)
    except TFClusterError as error:
        return Finding("problem", summarize_error(error), "Try `transport: grpc` in your specs.")
    refusal = re.search(r"\S+ cannot share memory .*", cluster["worker:0"].logs())
    if shared and not refusal:
        return Finding("ok", "4 MB went to the ps and back through shared memory.")
    return Finding(
        "warning",
        f"Large variables go over gRPC, which is slower. {refusal[0] if refusal else ''}".strip(),
        "Shared memory needs Linux, the call memfd_create, and no `ulimit -f`. Where that cannot "
        "be had, set `transport: grpc`.",
    )


def _advice(error: TFClusterError) -> str:
    if isinstance(error, ClusterTimeout):
        return (
            "On a slow disk or a busy host, try a longer `--timeout`, and raise `timeouts.start` "
            "in your specs. Otherwise see whether a firewall drops traffic to 127.0.0.1."
        )
    if "the process that imports TensorFlow" in str(error):
        return (
            f'TensorFlow cannot be imported: see `{sys.executable} -c "import tensorflow"`. '
            "Reinstall it, best in a new virtual environment."
        )
    return "See to the other findings, and run this again."


def _count(task: "Task") -> int:
    total = task.variable("total", 0)
    task.barrier("opened").wait()
    total.assign_add(1)
    task.barrier("added", via="server").wait()
    return int(total.read())


def _move_array(task: "Task") -> bool:
    """Returns whether this task has mapped a shared-memory segment."""
    import numpy as np

    sent = np.arange(1_000_000, dtype="float32")
    variable = task.variable("array", shape=sent.shape, dtype=sent.dtype)
    variable.assign(sent)
    np.testing.assert_array_equal(variable.read(), sent)
    return LINUX and "tfcluster-window" in Path("/proc/self/maps").read_text()
