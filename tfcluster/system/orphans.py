"""The last resort, for when an agent and its watchdog were both killed."""

import time
from functools import partial

import psutil

from tfcluster.system.leftovers import remove_leftovers
from tfcluster.system.processes import kill_all, variable_of

_EXEC_TIME = 0.05  # a process shows no environment while it starts another program


def kill_orphans(token: str) -> None:
    """What that agent started still has its token in the environment."""
    kill_all(partial(_marked, token))
    time.sleep(_EXEC_TIME)
    kill_all(partial(_marked, token))
    remove_leftovers(token)


def _marked(token: str) -> list[psutil.Process]:
    return [
        process
        for process in map(_process, psutil.pids())
        if process and (variable_of(process, "TFCLUSTER_AGENT") or "").endswith(token)
    ]


def _process(pid: int) -> psutil.Process | None:
    try:
        return psutil.Process(pid)
    except psutil.Error:
        return None
