"""The last resort, for when an agent and its watchdog were both killed."""

import time
from functools import partial

import psutil

from tfcluster.system.leftovers import remove_leftovers
from tfcluster.system.processes import kill_all, variable_of

_EXEC_TIME = 0.05  # a process shows no environment while it starts another program


def kill_orphans(token: str) -> None:
    """Kills what that agent started, which still has its token in the environment."""
    kill_all(partial(_with_token, token))
    time.sleep(_EXEC_TIME)
    kill_all(partial(_with_token, token))
    remove_leftovers(token)


def _with_token(token: str) -> list[psutil.Process]:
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
