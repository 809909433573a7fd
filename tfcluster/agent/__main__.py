"""Starts an agent on the launcher's own machine: `python -m tfcluster.agent TOKEN OWNER_PID`."""

import sys

from tfcluster.agent.watchdog import run_agent

if __name__ == "__main__":
    run_agent(sys.argv[1], int(sys.argv[2]))
