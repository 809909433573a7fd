"""The one `Task` of this process."""

import os
import threading

from tfcluster.task.agent_link import AgentLink
from tfcluster.task.handle import Task
from tfcluster.task.identity import read_tf_config, standalone_identity

_lock = threading.RLock()
_task: Task | None = None


def current_task(standalone: bool = False) -> Task:
    """Returns this process's task. It needs only TF_CONFIG, and raises SpecError without it.

    With `standalone`, a process without TF_CONFIG is worker:0 of a cluster of one instead.
    """
    global _task
    with _lock:
        if _task is None and standalone and not os.environ.get("TF_CONFIG"):
            _task = Task(standalone_identity(), 0, None)
        if _task:
            return _task
        agent, name = os.environ.get("TFCLUSTER_AGENT"), os.environ.get("TFCLUSTER_TASK")
        return set_current_task(AgentLink(agent, name) if agent and name else None)


def is_in_cluster() -> bool:
    return _task is not None or bool(os.environ.get("TF_CONFIG"))


def set_current_task(link: AgentLink | None, is_resident: bool = False) -> Task:
    global _task
    identity = read_tf_config(os.environ.get("TF_CONFIG"))
    attempt = os.environ.get("TFCLUSTER_ATTEMPT", "")
    _task = Task(identity, int(attempt) if attempt.isdecimal() else 0, link, is_resident)
    return _task


def _forget() -> None:
    # A forked child has none of the threads, and must not talk on its parent's connections.
    global _lock, _task
    _lock, _task = threading.RLock(), None


os.register_at_fork(after_in_child=_forget)
