"""Runs an agent, with the launcher on stdio.

The agent runs under a watchdog, and both adopt orphans. Whichever of the two is killed, the other
still has every process of the cluster below it and ends them all.
"""

import contextlib
import os
import signal
import traceback
from typing import NoReturn

from tfcluster.agent.agent import Agent
from tfcluster.agent.environment.workdir import remove_copy
from tfcluster.system.leftovers import remove_leftovers
from tfcluster.system.linux import adopt_orphans
from tfcluster.system.processes import descendants, kill_all
from tfcluster.system.signals import STOP_SIGNALS, WARNING_SIGNALS, handle, outlive_warnings

_FORWARDED = *STOP_SIGNALS, signal.SIGTSTP


def run_agent(token: str, owner: int | None) -> NoReturn:
    """`owner` is the launcher's pid, if that is on this machine."""
    # Both are inherited, and either would hide the exit of a child.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    outlive_warnings()
    from_launcher, to_launcher = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    from_watchdog, to_agent = os.pipe()
    agent = os.fork()
    code = 1
    try:
        adopt_orphans()
        if agent == 0:
            os.close(to_agent)
            os.setpgid(0, 0)  # so that one signal to a group cannot kill both
            Agent(token, from_launcher, to_launcher).serve(from_watchdog, owner)
            code = 0
        else:
            for fd in (from_launcher, to_launcher, from_watchdog):
                os.close(fd)
            code = _wait_for(agent, to_agent)
    except BaseException:
        traceback.print_exc()
    finally:
        kill_all(descendants)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        with contextlib.suppress(OSError):
            remove_copy(token)
        remove_leftovers(token)
        os._exit(code)


def _wait_for(agent: int, to_agent: int) -> int:
    """Forwards signals meanwhile: with cgroups, Slurm signals only the process that it started."""

    def report_warning(number: int, _: object) -> None:
        # Through the pipe, since the agent takes a real signal to mean that every process got one.
        with contextlib.suppress(OSError):
            os.write(to_agent, bytes([number]))

    os.set_blocking(to_agent, False)
    handle(WARNING_SIGNALS, report_warning)
    handle(_FORWARDED, lambda number, _: os.kill(agent, number))
    # Without reaping, so that the handlers above cannot hit a recycled pid.
    ended = os.waitid(os.P_PID, agent, os.WEXITED | os.WNOWAIT)
    handle(_FORWARDED, signal.SIG_IGN)
    assert ended is not None
    return ended.si_status if ended.si_code == os.CLD_EXITED else 128 + ended.si_status
