"""The job names that mean something to TensorFlow, and the TF_CONFIG that tells a task its own."""

import json
from collections.abc import Iterable, Mapping, Sequence

from tfcluster.names import index_of, job_of

ROLES = ("chief", "worker", "ps", "evaluator")
# As a TFJob spells them. Its Master is a chief, which TF_CONFIG lists under the old name "master".
TFJOB_ROLES = {role.lower(): role for role in ("Chief", "Master", "Worker", "PS", "Evaluator")}


def canonical_job(name: str) -> str:
    """TensorFlow knows its roles only in lower case. Other names are the user's, and stay."""
    return name.lower() if name.lower() in ROLES else name


def find_job(name: str, jobs: Iterable[str]) -> str | None:
    """The job that `name` refers to, in any case."""
    return next((job for job in jobs if job.lower() == name.lower()), None)


def tf_config(task: str, addresses: Mapping[str, Sequence[str]]) -> str:
    """The value of TF_CONFIG for one task."""
    own_job = job_of(task)
    # ParameterServerStrategy waits forever for a listed evaluator that runs no server.
    cluster = {
        job: list(hosts) for job, hosts in addresses.items() if job != "evaluator" or job == own_job
    }
    return json.dumps({"cluster": cluster, "task": {"type": own_job, "index": index_of(task)}})
