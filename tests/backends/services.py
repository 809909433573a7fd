"""What the real sshd and the real Slurm of these tests have in common."""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import psutil
import pytest
from network import Network, processes_on
from waiting import until

import tfcluster
from tfcluster.system.processes import describe, kill_all

# Each check reads every process of the machine, or runs one of Slurm's commands.
eventually = partial(until, pause=0.1)


class Service:
    """Daemons on the hosts of a network of their own, with all their files in `folder`.

    This class itself has no host but the launcher's, and so stands for `backend: local`.
    """

    HOSTS: tuple[str, ...] = ()
    CLIENTS: tuple[str, ...] = ()
    """The programs through which a launcher uses the service."""
    HELPERS: tuple[str, ...] = ()
    """The service's own processes for a session, which end a little after it."""

    def __init__(self, network, folder):
        self.network, self.folder = network, folder
        self.hosts = network.hosts
        self.prefix = network.launcher.enter_named()
        self._daemons, self._lasting = [], []

    @classmethod
    @contextlib.contextmanager
    def running(cls):
        # Not under pytest's folders, whose paths are too long for a Unix socket.
        with (
            tempfile.TemporaryDirectory(prefix="tfcluster-test-") as folder,
            Network(cls.HOSTS) as network,
            contextlib.closing(cls(network, Path(folder))) as service,
        ):
            service._set_up()
            service._lasting = service.processes()
            yield service

    def settings(self):
        """The keys of a spec that runs on these hosts."""
        return {}

    def admit(self):
        """Returns the variables that a launcher needs, once there is room for its cluster."""
        return {}

    def launch(self, environ=None, **spec):
        """`tfcluster.launch` in this process, which saves starting a launcher.

        This process is on none of the hosts, so the `CLIENTS` are made to run on the launcher's.
        """
        wrappers = self.folder / "clients"
        if not wrappers.exists():
            wrappers.mkdir()
            for client in self.CLIENTS:
                argv = shlex.join([*self.prefix, shutil.which(client)])
                (wrappers / client).write_text(f'#!/bin/sh\nexec {argv} "$@"\n')
                (wrappers / client).chmod(0o755)
        with pytest.MonkeyPatch.context() as patch:  # a back end reads its variables only once
            for name, value in (environ or {}).items():
                patch.setenv(name, value)
            patch.setenv("PATH", str(wrappers), prepend=os.pathsep)
            return tfcluster.launch(echo=False, **{**self.settings(), **spec})

    def processes(self, host=None):
        """All but the daemons that runs on this host, or on any, the launcher's included."""
        hosts = [host] if host else [self.network.launcher, *self.hosts]
        return [each for each in processes_on(hosts) if each not in self._lasting]

    def strays(self, host=None):
        """Describes what runs and is no part of the service."""
        return [describe(each) for each in self.processes(host) if not self._is_part(each)]

    def assert_idle(self):
        """No process of a run may exist now, and soon no session either."""
        assert self.strays() == []
        eventually(lambda: not self.processes(), explain=lambda: [*map(describe, self.processes())])

    def reset(self):
        self.network.heal()
        kill_all(self.processes)

    def logs(self):
        return "".join(f"== {log.name}\n{log.read_text()}" for log in self.folder.glob("*.log"))

    def close(self):
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()

    def _set_up(self):
        pass

    def _is_part(self, process):
        try:
            return process.name() in self.HELPERS
        except psutil.NoSuchProcess:
            return True

    def _start(self, name, argv, env):
        with (self.folder / f"{name}.log").open("wb") as log:
            daemon = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", *map(str, argv)],
                cwd=self.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._daemons.append(daemon)

    def _wait_until(self, condition):
        def checked():
            assert all(daemon.poll() is None for daemon in self._daemons), self.logs()
            return condition()

        until(checked, explain=self.logs)
