"""The services start once in each test process that needs them, which takes a second or two."""

import contextlib
import tempfile
from pathlib import Path

import pytest
from hosts.slurm import Slurm
from hosts.sshd import Sshd
from network import Network


@contextlib.contextmanager
def _running(service, names):
    # Not under pytest's folders, whose paths are too long for a Unix socket.
    with (
        tempfile.TemporaryDirectory(prefix="tfcluster-test-") as folder,
        Network(names) as network,
        service(network, Path(folder)) as running,
    ):
        yield running


@pytest.fixture(scope="session")
def sshd_service():
    with _running(Sshd, ["a", "b", "c"]) as service:
        yield service


@pytest.fixture(scope="session")
def slurm_service():
    with _running(Slurm, ["a", "b"]) as service:
        yield service


@pytest.fixture
def sshd(sshd_service):
    """The hosts a, b and c, with sshd."""
    yield sshd_service
    sshd_service.reset()


@pytest.fixture
def slurm(slurm_service):
    """A Slurm with the nodes a and b."""
    yield slurm_service
    slurm_service.reset()
