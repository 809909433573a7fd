import json
import os
import subprocess
import uuid

import pexpect
import psutil
import pytest
from programs import TFCLUSTER
from waiting import TIMEOUT, until

from tfcluster.client.control import ControlClient
from tfcluster.system.processes import is_alive, kill_all, variable_of


class Shell:
    """Runs tfcluster's commands in one folder, on a cluster with a name that no other test has."""

    def __init__(self, folder, factory):
        self._factory, self._cluster = factory, None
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
        # A cluster from `up` would otherwise stay for ever if this process is killed.
        timeouts = {"run": 4 * TIMEOUT, **settings.pop("timeouts", {})}
        text = json.dumps({"name": self.name, "jobs": jobs, "timeouts": timeouts, **settings})
        (self.folder / "spec.yaml").write_text(text)
        return "spec.yaml"

    def launch(self, jobs, **settings):
        """A cluster for the commands to look at. It is ready in a tenth of the time of `up`."""
        where = {"workdir": self.folder, "run_dir": self.folder / ".tfcluster/runs/launched"}
        self._cluster = self._factory(jobs=jobs, name=self.name, echo=False, **where, **settings)
        return self._cluster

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

        def check():
            with ControlClient(self.name) as control:
                seen.append(control.ask("status")["tasks"])
            return seen[-1] if seen[-1] and condition(seen[-1]) else None

        return until(check, explain=lambda: seen[-1])

    def await_log(self, task, text):
        logs = f".tfcluster/runs/*/logs/{task.replace(':', '-')}.log"
        until(lambda: any(text in path.read_text() for path in self.folder.glob(logs)))

    def processes(self):
        everyone = psutil.process_iter()
        return [p for p in everyone if variable_of(p, "TEST_MARK") == self.name and is_alive(p)]

    def process(self, pid):
        """Unlike psutil.Process(pid), it is sure to be one that this shell started."""
        (process,) = [each for each in self.processes() if each.pid == pid]
        return process

    def launcher(self):
        with ControlClient(self.name) as control:
            return self.process(control.ask("describe")["pid"])

    def close(self):
        if self._cluster:
            self._cluster.close()
        kill_all(self.processes)
        for terminal in self._terminals:
            terminal.close()


@pytest.fixture
def shell(tmp_path, tf_cluster_factory):
    shell = Shell(tmp_path, tf_cluster_factory)
    yield shell
    shell.close()
