"""Starts an agent whose launcher is at the other end of ssh or srun."""

import os
import secrets
from typing import NoReturn

from tfcluster.agent.warden import run_agent
from tfcluster.protocol.greeting import own_greeting


def main() -> NoReturn:
    os.write(1, own_greeting().line())
    run_agent(secrets.token_hex(12), owner=None)
