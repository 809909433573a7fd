"""What ssh or srun runs on a host: an agent, or with "sweep" the clean-up after a killed one."""

import os
import sys

from tfcluster.system.imports import lasting_imports


def main() -> None:
    with lasting_imports():
        from tfcluster.agent.environment.workdir import remove_copy
        from tfcluster.agent.watchdog import run_agent
        from tfcluster.protocol.wire.greeting import own_greeting
        from tfcluster.system.orphans import kill_orphans

    # First, since a launcher of another version may pass other arguments.
    os.write(1, own_greeting().line())
    match sys.argv[1:]:
        case [token]:
            run_agent(token, owner=None)
        case [token, "sweep"] if token:
            kill_orphans(token)
            remove_copy(token)
