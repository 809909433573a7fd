"""Runs a program as a user would, and finds every process that it leads to."""

import json
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
from waiting import TIMEOUT, until

from tfcluster.system.processes import is_alive, kill_all, variable_of

ROOT = Path(__file__).parent.parent
SITE = str(ROOT / "tests/site")
"""On the PYTHONPATH of every test's processes. Its sitecustomize.py says why."""
TFCLUSTER = [sys.executable, "-m", "tfcluster"]


class Program:
    """Its stdout and stderr go to one file, as they would to one screen."""

    def __init__(self, argv, folder, env=None, **options):
        self.folder = folder
        self._mark = uuid.uuid4().hex
        self._screen = folder / f"screen-{self._mark}"
        with self._screen.open("wb") as screen:
            self.process = subprocess.Popen(
                [str(word) for word in argv],
                cwd=folder,
                env={**os.environ, "TEST_MARK": self._mark, **(env or {})},
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": screen, "stderr": screen, **options},
            )

    @property
    def screen(self):
        return self._screen.read_text(errors="replace")

    @property
    def summary(self):
        (path,) = self.folder.glob(".tfcluster/runs/*/summary.json")
        return json.loads(path.read_text())

    def log(self, task):
        (path,) = self.folder.glob(f".tfcluster/runs/*/logs/{task.replace(':', '-')}.log")
        return path.read_bytes()

    def lines_of(self, task):
        return re.findall(rf"(?m)^{task} *\| (.*)$", self.screen)

    def expect(self, pattern, count=1):
        """Waits until the screen has that many matches, and returns them."""

        def matches():
            found = re.findall(pattern, self.screen)
            return found if len(found) >= count else None

        return until(matches, explain=lambda: self.screen)

    def finish(self, code=0, seconds=TIMEOUT):
        """Checks the exit status, and that no process is left at that very moment."""
        until(lambda: self.process.poll() is not None, seconds, lambda: self.screen)
        assert self.process.returncode == code, self.screen[-5000:]
        assert self.processes() == []
        return self

    def processes(self):
        everyone = psutil.process_iter()
        return [p for p in everyone if variable_of(p, "TEST_MARK") == self._mark and is_alive(p)]

    def server_of(self, task):
        port = int(re.findall(rb"grpc://127.0.0.1:(\d+)", self.log(task))[0])
        return next(
            process
            for process in self.processes()
            if any(c.status == "LISTEN" and c.laddr.port == port for c in process.net_connections())
        )

    def agents(self):
        """The watchdog, then the agent."""
        (watchdog,) = psutil.Process(self.process.pid).children()
        return [watchdog, *watchdog.children()]

    def close(self):
        kill_all(self.processes)
        self.process.kill()
        self.process.wait()
