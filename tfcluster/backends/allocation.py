"""The Slurm job that this process runs in: its nodes, which task goes where, and its end."""

import contextlib
import os
import re
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from tfcluster.backends.client import Queries
from tfcluster.errors import LaunchError, SpecError
from tfcluster.names import job_of
from tfcluster.spec import Spec
from tfcluster.spec.hosts import place_pinned

_NODE_SHARE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=(\S*)(.*)$", re.MULTILINE)
_GPUS = re.compile(r"\bgpu(?::[^:(,\s]+)?:(\d+)")
_STATE = re.compile(r"^ +JobState=(\S+) Reason=(\S+)", re.MULTILINE)
_PREEMPTED = re.compile(r"^ +(?:PreemptEligibleTime=\S+ )?PreemptTime=(?!None)", re.MULTILINE)
_RESTARTS = re.compile(r"^ +Requeue=\d+ Restarts=(\d+)", re.MULTILINE)
_MAY_REQUEUE = re.compile(r"^ +Requeue=1 ", re.MULTILINE)
_ANSWER_TIMEOUT = 5.0
_GRACE_POLL = 30.0
_ALIVE = ("RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING")


@dataclass(frozen=True)
class NodeShare:
    """What a job has of one node."""

    cpus: int
    gpus: int


@dataclass(frozen=True)
class Allocation:
    job: str
    nodes: dict[str, NodeShare]
    restarts: int = 0
    """How often the job had been requeued when this run began."""

    @classmethod
    def current(cls, timeout: float) -> "Allocation":
        """Raises SpecError outside a job, and LaunchError where Slurm does not answer."""
        if not (job := os.environ.get("SLURM_JOB_ID")):
            raise SpecError(
                "backend: slurm runs inside a Slurm job, and this is not one: SLURM_JOB_ID is not "
                "set. Queue one with `tfcluster submit SPEC`, or run this under `salloc`."
            )
        # A heterogeneous job has a record for each part, and steps run in the first.
        record = _scontrol(timeout, "--details", "job", job).partition("\nJobId=")[0]
        nodes = {}
        for names, cpus, rest in _NODE_SHARE.findall(record):
            share = NodeShare(_count(cpus), sum(map(int, _GPUS.findall(rest))))
            nodes.update(dict.fromkeys(_expand(names, timeout), share))
        if ending := _ending(job, record, _restarts(record)):
            raise LaunchError(f"{ending} Start a new job, or leave the shell of the old one.")
        if not nodes:
            raise LaunchError(f"`scontrol --details show job {job}` lists no node to run on.")
        return cls(job, nodes, _restarts(record))

    def place(self, spec: Spec) -> dict[str, str]:
        """Tasks without `hosts` spread over the nodes, in proportion to what the job has there."""
        placed = place_pinned(spec)
        for task, node in placed.items():
            if node not in self.nodes:
                raise SpecError(
                    f"{task} is to run on {node}, but Slurm job {self.job} has only "
                    f"{', '.join(self.nodes)}. Ask for it with --nodelist, or remove `hosts`."
                )
        wanted = {task: spec.jobs[job_of(task)].gpus or 0 for task in spec.tasks}
        tasks: Counter[str] = Counter()
        free: dict[str, float] = {node: share.gpus for node, share in self.nodes.items()}

        def crowding(node: str) -> float:
            return (tasks[node] + 1) / self.nodes[node].cpus

        for task in sorted(spec.tasks, key=lambda task: (task not in placed, -wanted[task])):
            if task not in placed:
                most = max(free.values())
                roomy = [node for node in free if not wanted[task] or free[node] == most]
                placed[task] = min(roomy, key=crowding)
            tasks[placed[task]] += 1
            free[placed[task]] -= wanted[task]
        return {task: placed[task] for task in spec.tasks}

    def ask_ending(
        self, queries: Queries, then: Callable[[str | None], None], tries: int = 2
    ) -> None:
        """`then` gets why Slurm is ending the job, if it is."""

        def read(record: str) -> None:
            if record or tries == 1:
                then(_ending(self.job, record, self.restarts))
            else:  # the TERM that ends the job may hit scontrol too
                self.ask_ending(queries, then, tries - 1)

        queries.ask(["scontrol", "show", "job", self.job], _ANSWER_TIMEOUT, read)


def wait_out_grace_time(say: Callable[[str], None]) -> None:
    """Slurm requeues a preempted job only if its batch script lasts until its GraceTime is over.

    So where this process is that script, it stays until Slurm ends it or the job.
    """
    with contextlib.suppress(LaunchError, psutil.Error):
        started_by_slurm = psutil.Process(os.getppid()).name() == "slurmstepd"
        job = os.environ["SLURM_JOB_ID"]
        if started_by_slurm and "SLURM_STEP_ID" not in os.environ and _is_in_grace_time(job):
            say("Waiting for Slurm to end the job, which it would not requeue if this exited now.")
            while _is_in_grace_time(job):
                time.sleep(_GRACE_POLL)


def _is_in_grace_time(job: str) -> bool:
    record = _scontrol(_GRACE_POLL, "job", job)
    state = _STATE.search(record)
    running = state and state[1] == "RUNNING"
    return bool(running and _PREEMPTED.search(record) and _MAY_REQUEUE.search(record))


def _ending(job: str, record: str, restarts: int) -> str | None:
    found = _STATE.search(record)
    if not found:
        return None
    # For the length of its GraceTime, a job that got TERM for this reason is still RUNNING.
    if found[1] == "PREEMPTED" or _PREEMPTED.search(record):
        return f"Slurm job {job} was preempted."
    if _restarts(record) > restarts:
        return f"Slurm job {job} was requeued."
    if found[1] in _ALIVE:
        return None
    if found[1] == "TIMEOUT" or found[2] == "TimeLimit":
        return f"Slurm job {job} reached its time limit."
    if found[1] == "NODE_FAIL" or found[2] == "NodeDown":
        return f"Slurm job {job} lost a node."
    return f"Slurm job {job} was cancelled or has ended."


def _restarts(record: str) -> int:
    found = _RESTARTS.search(record)
    return int(found[1]) if found else 0


def _count(ranges: str) -> int:
    """Of the numbers in a text like "0-3,8", and at least 1."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return max(1, sum(int(last or first) - int(first) + 1 for first, last in spans))


def _expand(names: str, timeout: float) -> list[str]:
    return _scontrol(timeout, "hostnames", names).split() if "[" in names else names.split(",")


def _scontrol(timeout: float, *what: str) -> str:
    argv = ["scontrol", "show", *what]
    try:
        result = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout,
        )
        if result.returncode == 0:
            return result.stdout
        problem = f"failed: {(result.stderr or result.stdout).strip()}"
    except subprocess.TimeoutExpired:
        problem = f"gave no answer in {timeout:g} s"
    except OSError as error:
        problem = f"could not be run: {error.strerror}"
    raise LaunchError(
        f"`{' '.join(argv)}` {problem}. Check that Slurm's commands work here, and that the job "
        "in SLURM_JOB_ID still runs."
    )
