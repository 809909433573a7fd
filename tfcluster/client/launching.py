"""`tfcluster.launch`."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from tfcluster.backends.local import AgentPool
from tfcluster.client.cluster import Cluster
from tfcluster.errors import SpecError
from tfcluster.launcher.output.console import Console
from tfcluster.launcher.output.folder import RunFolder
from tfcluster.launcher.run import Run
from tfcluster.spec import Spec, load_spec, spec_from_dict

SpecSource = str | os.PathLike[str] | Mapping[str, Any] | None
_SETTINGS = {field.name for field in fields(Spec)} - {"notices"}


def launch(
    spec: SpecSource = None,
    *,
    run_dir: str | os.PathLike[str] | None = None,
    echo: bool = True,
    **jobs: Any,
) -> Cluster:
    """Starts a cluster, and returns once every server answers.

    Give the path of a spec, a dict in its shape, or keywords: jobs such as `worker=3`, and
    top-level settings such as `timeouts={"sync": 30}`. `echo` prints the tasks' output. Logs and
    a summary are written only if `run_dir` is given.

    Raises SpecError, LaunchError, TaskFailed or ClusterTimeout, and then leaves nothing running.
    """
    return launch_from(AgentPool(), spec, run_dir=run_dir, echo=echo, **jobs)


def launch_from(agents: AgentPool, /, spec: SpecSource = None, **keywords: Any) -> Cluster:
    """Like `launch`, with an agent from this pool."""
    return Cluster(prepare_run(agents, spec, **keywords))


def has_jobs(keywords: Mapping[str, Any]) -> bool:
    """Whether these arguments of `launch` say which jobs there are."""
    return bool(keywords.keys() - (_SETTINGS - {"jobs"}) - {"run_dir", "echo"})


def prepare_run(
    agents: AgentPool,
    /,
    spec: SpecSource = None,
    *,
    run_dir: str | os.PathLike[str] | None = None,
    echo: bool = True,
    **keywords: Any,
) -> Run:
    resolved = _resolve(spec, keywords)
    folder = None if run_dir is None else RunFolder(resolved.name, Path(run_dir))
    console = Console.for_library(resolved.tasks) if echo else Console(resolved.tasks)
    try:
        return Run(resolved, console, folder, agents, until_closed=True)
    except BaseException:
        console.close()
        raise


def _resolve(spec: SpecSource, keywords: dict[str, Any]) -> Spec:
    if spec is not None and keywords:
        raise SpecError(f"Give a spec or keywords, not both. Move {', '.join(keywords)} into it.")
    if isinstance(spec, (str, os.PathLike)):
        return load_spec(spec)
    if spec is not None:
        return spec_from_dict(spec)
    if not keywords:
        raise SpecError("Give a spec, or jobs as in launch(ps=1, worker=2).")
    settings = {key: value for key, value in keywords.items() if key in _SETTINGS}
    jobs = {key: value for key, value in keywords.items() if key not in _SETTINGS}
    if "workers" in jobs and "worker" not in jobs:  # as on the command line
        raise SpecError('TensorFlow knows no job "workers". Did you mean worker=...?')
    if jobs and "jobs" in settings:
        raise SpecError(
            f"Give jobs= or jobs as keywords, not both. Move {', '.join(jobs)} into it."
        )
    return spec_from_dict({"jobs": jobs, **settings})
