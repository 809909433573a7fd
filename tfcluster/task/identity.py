"""Which task this process is, according to TF_CONFIG."""

import atexit
import json
import re
import socket
from dataclasses import dataclass

from tfcluster.errors import SpecError
from tfcluster.names import task_name
from tfcluster.system.loopback import wildcard_socket

_SHAPE = '{"cluster": {"worker": ["host:port"]}, "task": {"type": "worker", "index": 0}}'
# TensorFlow takes no others. For another name of a job, its server aborts the process.
_JOB = re.compile("[A-Za-z][A-Za-z0-9_]{0,254}")
_ADDRESS = re.compile(r"[^\s/]*:([0-9]{1,5})")


@dataclass(frozen=True)
class Identity:
    job: str
    index: int
    cluster: dict[str, list[str]]


def read_tf_config(text: str | None) -> Identity:
    if not text:
        raise SpecError(
            "This process is no task of a cluster, since TF_CONFIG is not set. Start it with "
            f"`tfcluster run`, call current_task(standalone=True), or set TF_CONFIG like {_SHAPE}"
        )
    try:
        return _parse(text)
    except (ValueError, RecursionError) as error:
        raise SpecError(f"TF_CONFIG is wrong: {error}. It should look like {_SHAPE}") from None


def standalone_identity() -> Identity:
    """Holds a port for as long as this process lives, in case it comes to need a server."""
    placeholder = wildcard_socket()
    atexit.register(placeholder.close)
    placeholder.bind(("", 0))
    placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # for the server alone
    return Identity("worker", 0, {"worker": [f"127.0.0.1:{placeholder.getsockname()[1]}"]})


def _parse(text: str) -> Identity:
    config = json.loads(text)
    cluster, task = (_mapping(config, key) for key in ("cluster", "task"))
    jobs = {name: _addresses(name, listed) for name, listed in cluster.items()}
    job, index = task.get("type"), str(task.get("index", 0))
    if not isinstance(job, str) or not _JOB.fullmatch(job) or not re.fullmatch("[0-9]{1,6}", index):
        raise ValueError('"task" needs a "type" that names a job, and an "index" from 0')
    # Kubeflow and Estimator leave the evaluator out of the cluster.
    if int(index) >= len(jobs.get(job, ())) and job != "evaluator":
        raise ValueError(f"its cluster has no {task_name(job, int(index))}")
    return Identity(job, int(index), jobs)


def _addresses(job: str, listed: object) -> list[str]:
    if not _JOB.fullmatch(job):
        raise ValueError(
            f'{job[:80]!r} cannot name a job, which takes a letter, then letters, digits and "_"'
        )
    if not isinstance(listed, list) or not all(isinstance(each, str) for each in listed):
        raise ValueError(f'the job "{job}" is not a list of addresses')
    for index, address in enumerate(listed):
        found = _ADDRESS.fullmatch(address)
        if not found or not address.isprintable() or int(found[1]) > 65535:
            raise ValueError(f"{task_name(job, index)} has {address[:80]!r}, which is no host:port")
    return listed


def _mapping(config: object, key: str) -> dict[str, object]:
    if not isinstance(config, dict) or not isinstance(config.get(key), dict):
        raise ValueError(f'it has no "{key}" object')
    return dict(config[key])
