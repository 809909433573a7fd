"""Starts a child of the agent."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from tfcluster.system.linux import die_with


def spawn(
    argv: Sequence[str], workdir: str, env: dict[str, str], output: int, keep: Sequence[int] = ()
) -> "subprocess.Popen[bytes]":
    """The child leads its own session, so that the terminal's Ctrl-C reaches only the launcher."""
    agent = os.getpid()

    def prepare() -> None:
        die_with(agent)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # tasks are stopped by it, whoever ignores it

    return subprocess.Popen(
        [sys.executable if argv[0] == "python" else argv[0], *argv[1:]],
        cwd=workdir,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=keep,
        start_new_session=True,
        preexec_fn=prepare,  # safe, as the agent has no threads
    )
