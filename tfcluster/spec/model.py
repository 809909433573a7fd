"""A resolved spec: checked, with every default and short form spelled out."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from tfcluster.names import task_name

FORMAT = 1

Hosts = tuple[str, ...] | str | None
"""Host names, or the path of a hostfile as it was written."""


@dataclass(frozen=True)
class Job:
    """A group of like tasks. Without a `command` they are resident."""

    replicas: int
    command: tuple[str, ...] | None
    env: dict[str, str]
    preload: bool
    restarts: int
    threads: int | Literal["auto"]
    gpus: float | None
    ports: Literal["auto"] | tuple[int, ...]
    server: bool
    hosts: Hosts


@dataclass(frozen=True)
class Timeouts:
    """In seconds."""

    start: float
    run: float | None
    linger: float
    stop: float
    sync: float


@dataclass(frozen=True)
class Checkpoint:
    dir: str
    every: float
    keep: int


@dataclass(frozen=True)
class Spec:
    """A whole cluster. Every job has at least one task, and `workdir` is absolute."""

    name: str
    workdir: Path
    env: dict[str, str]
    jobs: dict[str, Job]
    wait_for: tuple[str, ...]
    restarts: int
    timeouts: Timeouts
    checkpoint: Checkpoint | None
    malloc: Literal["auto", "system", "tcmalloc"]
    transport: Literal["auto", "grpc"]
    backend: Literal["local", "ssh", "slurm"]
    hosts: Hosts

    @property
    def tasks(self) -> list[str]:
        return [task_name(name, i) for name, job in self.jobs.items() for i in range(job.replicas)]

    def unsupported(self) -> list[str]:
        """A message for each valid setting that this version cannot carry out."""
        no_hosts = "Remove it to run every task on this host."
        found = []
        for name, job in self.jobs.items():
            if job.gpus:
                advice = "Remove it, and choose GPUs with CUDA_VISIBLE_DEVICES in the job's env."
                found.append((f"jobs.{name}.gpus above 0", advice))
            if job.hosts is not None:
                found.append((f"jobs.{name}.hosts", no_hosts))
        if self.backend != "local":
            found.append((f"backend: {self.backend}", no_hosts))
        if self.hosts is not None:
            found.append(("hosts", no_hosts))
        return [
            f"{setting} is not supported by this version of tfcluster. {advice}"
            for setting, advice in found
        ]

    def to_data(self) -> dict[str, Any]:
        """The spec in JSON's types. Loading it gives an equal spec."""
        return {"format": FORMAT, **_json_ready(asdict(self))}


def _json_ready(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _json_ready(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return list(value)
    return str(value) if isinstance(value, Path) else value
