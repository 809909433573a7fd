import json
import os
import subprocess
import uuid

import pexpect
import psutil
import pytest
from programs import TFCLUSTER
from waiting import TIMEOUT, until

from tfcluster.system.processes import is_alive, kill_all, variable_of


class Shell:
    """Runs tfcluster's commands in one folder, on a cluster with a name that no other test has."""

    def __init__(self, folder):
        self.folder, self.name = folder, f"test-{uuid.uuid4().hex[:12]}"
        self.env = {**os.environ, "TEST_MARK": self.name, "TERM": "xterm", "NO_COLOR": "1"}
        self.env.pop("TMUX", None)
        self._terminals = []

    def __call__(self, *args, code=0, input="", prefix=()):
        done = subprocess.run(
            [*prefix, *TFCLUSTER, *args],
            cwd=self.folder,
            env=self.env,
            input=input,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stderr if code else done.stdout

    def spec(self, jobs, **settings):
        text = json.dumps({"name": self.name, "jobs": jobs, **settings})
        (self.folder / "spec.yaml").write_text(text)
        return "spec.yaml"

    def terminal(self, *args, columns=120):
        """The command on a terminal of its own."""
        program, *words = *TFCLUSTER, *args
        options = {"encoding": "utf-8", "timeout": TIMEOUT, "dimensions": (40, columns)}
        self._terminals.append(
            pexpect.spawn(program, words, cwd=self.folder, env=self.env, **options)
        )
        self._terminals[-1].delaybeforesend = None
        return self._terminals[-1]

    def finish(self, terminal, code=0):
        """Returns the rest of what the terminal showed."""
        terminal.expect(pexpect.EOF)
        terminal.wait()
        assert terminal.exitstatus == code, terminal.before
        return terminal.before

    def status(self, condition=lambda tasks: True):
        """Each task's status, once that meets the condition."""
        seen = []

        def look():
            seen.append(json.loads(self("status", self.name, "--json"))["tasks"])
            return seen[-1] if seen[-1] and condition(seen[-1]) else None

        return until(look, explain=lambda: seen[-1])

    def await_log(self, task, text):
        logs = f".tfcluster/runs/*/logs/{task.replace(':', '-')}.log"
        until(lambda: any(text in path.read_text() for path in self.folder.glob(logs)))

    def processes(self):
        everyone = psutil.process_iter()
        return [p for p in everyone if variable_of(p, "TEST_MARK") == self.name and is_alive(p)]

    def close(self):
        kill_all(self.processes)
        for terminal in self._terminals:
            terminal.close()


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    shell.close()
