"""Starts an agent on the launcher's own machine: `python -m tfcluster.agent TOKEN OWNER_PID`."""

import sys

from tfcluster.system.imports import lasting_imports

if __name__ == "__main__":
    with lasting_imports():
        from tfcluster.agent.watchdog import run_agent
    run_agent(sys.argv[1], int(sys.argv[2]))
