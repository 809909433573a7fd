"""Which task this process is, according to TF_CONFIG."""

import json
from dataclasses import dataclass

from tfcluster.errors import SpecError
from tfcluster.names import task_name

_SHAPE = '{"cluster": {"worker": ["host:port"]}, "task": {"type": "worker", "index": 0}}'


@dataclass(frozen=True)
class Identity:
    job: str
    index: int
    cluster: dict[str, list[str]]


def read_tf_config(text: str | None) -> Identity:
    if not text:
        raise SpecError(
            "This process is no task of a cluster, since TF_CONFIG is not set. Start it with "
            f"`tfcluster run`, or set TF_CONFIG like {_SHAPE}"
        )
    try:
        return _parse(text)
    except (ValueError, RecursionError) as error:
        raise SpecError(f"TF_CONFIG is wrong: {error}. It should look like {_SHAPE}") from None


def _parse(text: str) -> Identity:
    config = json.loads(text)
    cluster, task = (_mapping(config, key) for key in ("cluster", "task"))
    for name, addresses in cluster.items():
        if not isinstance(addresses, list) or not all(isinstance(a, str) for a in addresses):
            raise ValueError(f'the job "{name}" is not a list of addresses')
    job, index = task.get("type"), str(task.get("index", 0))
    if not isinstance(job, str) or not index.isdecimal():
        raise ValueError('"task" needs a "type" and an "index" from 0')
    jobs = {job: addresses for job, addresses in cluster.items() if isinstance(addresses, list)}
    # Kubeflow and Estimator leave the evaluator out of the cluster.
    if int(index) >= len(jobs.get(job, ())) and job != "evaluator":
        raise ValueError(f"its cluster has no {task_name(job, int(index))}")
    return Identity(job, int(index), jobs)


def _mapping(config: object, key: str) -> dict[str, object]:
    if not isinstance(config, dict) or not isinstance(config.get(key), dict):
        raise ValueError(f'it has no "{key}" object')
    return dict(config[key])
