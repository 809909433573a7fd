"""A reserved port is free for the task's server and for nobody else, whatever the kernel."""

import errno
import os
import shutil
import socket
import sys

import pytest

from tfcluster.agent.network import ports
from tfcluster.errors import LaunchError

RESERVE_AND_SERVE = """
import os, socket
from tfcluster.system.loopback import confine, is_exposed
from tfcluster.agent.network.ports import ReservedPorts
from tfcluster.errors import LaunchError

ours = ReservedPorts()
ours.reserve({"worker:0": None})
port = ours.of["worker:0"]
for _ in range(2):  # the second server is that of a restart
    with socket.create_server(("", port)) as server:
        socket.create_connection(("127.0.0.1", port), timeout=60).close()
        server.accept()[0].close()
another_launch = lambda: ReservedPorts().reserve({"ps:0": port})
for take in (another_launch, lambda: socket.socket().bind(("", port))):
    try:
        take()
    except (LaunchError, OSError):
        print("refused")
with socket.create_server(("", port)):
    try:
        assert confine(os.getpid(), port) and not is_exposed(port), "open, and without a warning"
    except OSError:
        pass
"""


@pytest.fixture
def kernel(monkeypatch):
    """Makes a bind fail beside an open socket that does not admit it, by the given rule."""
    bound = {}

    def imitate(admits):
        class Socket(socket.socket):
            def bind(self, address):
                if self.family == socket.AF_UNIX:
                    return super().bind(address)
                for other, (port, had_reuse) in bound.items():
                    if other.fileno() >= 0 and port == address[1] and not admits(had_reuse):
                        raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
                super().bind(address)
                reuse = self.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR)
                bound[self] = self.getsockname()[1], reuse

        monkeypatch.setattr(socket, "socket", Socket)

    ports._reuse_that_admits_a_server.cache_clear()
    yield imitate
    ports._reuse_that_admits_a_server.cache_clear()


@pytest.mark.parametrize(
    ("admits", "reserves"),
    [
        pytest.param(lambda had_reuse: True, True, id="flags count whenever they are set"),
        pytest.param(lambda had_reuse: had_reuse, True, id="flags are fixed by bind"),
        pytest.param(lambda had_reuse: False, False, id="no port is shared"),
    ],
)
def test_a_server_can_bind_a_reserved_port_and_another_launch_cannot(kernel, admits, reserves):
    kernel(admits)
    reserved, wanted = ports.ReservedPorts(), None
    for _ in ("a free port", "the same one, pinned"):
        try:
            reserved.reserve({"worker:0": wanted})
            wanted = reserved.of["worker:0"]
            socket.create_server(("", wanted)).close()
            with pytest.raises(LaunchError, match=f"ps:0 cannot have port {wanted}: it is in use"):
                ports.ReservedPorts().reserve({"ps:0": wanted})
            if reserves:
                with socket.socket() as rival, pytest.raises(OSError, match="in use"):
                    rival.bind(("", wanted))
        finally:
            reserved.release()


def test_on_gvisor_itself(program, tmp_path):
    if not shutil.which("runsc") or os.geteuid():
        pytest.skip("needs gVisor's runsc, and root")
    # In a mount namespace of its own, so that a killed runsc can leave no mount on this machine.
    sandbox = ["unshare", "--mount", "runsc"]
    sandbox += [f"--root={tmp_path}/runsc", "--network=none", "--ignore-cgroups", "do"]
    if program(*sandbox, "true").process.wait(60):
        pytest.skip("gVisor does not run on this machine")
    run = program(*sandbox, sys.executable, "-c", RESERVE_AND_SERVE)
    assert run.process.wait(60) == 0, run.screen
    assert run.screen.count("refused") == 2
