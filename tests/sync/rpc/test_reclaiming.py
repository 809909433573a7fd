"""A server that tfcluster starts does not grow with the steps that it has run."""

import ctypes
import os
import platform
from importlib.util import find_spec
from pathlib import Path

import pytest
from sync.harness import Cluster
from waiting import until

from tfcluster.sync.rpc import builds

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc's malloc")

STEPS = 1000
BUILD = builds.identify(Path(find_spec("tensorflow").origin).parent)


def heap():
    class Info(ctypes.Structure):
        _fields_ = (("words", ctypes.c_size_t * 10),)

    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = Info
    return ask().words[7]  # the bytes in use


def serve(task, address):
    """Returns a function that runs steps and tells the growth for each."""
    import tensorflow as tf

    from tfcluster.sync.rpc.session import Session
    from tfcluster.task.identity import Identity
    from tfcluster.task.server import start_server

    task.server = start_server(Identity(job="ps", index=0, cluster={"ps": [address]}), print)

    def plan():
        """What a sound step leaves now and then, a failed one always does."""
        return [], [tf.raw_ops.Assert(condition=False, data=["on purpose"])]

    failing = Session(address, ["ps:0"], 60).compile(plan)

    def run(steps):
        before = heap()
        for _ in range(steps):
            with pytest.raises(tf.errors.OpError):
                failing()
        return lambda: (heap() - before) / steps

    run(100)
    return run


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster(ps=3, worker=3, start_servers=False)
    yield cluster
    cluster.close()


@pytest.mark.skipif(BUILD not in builds.TESTED, reason=f"builds.py does not list {BUILD!r}")
def test_what_tensorflow_keeps_of_finished_steps_is_freed(cluster):
    def measure(task, address):
        from tfcluster.sync.rpc import reclaiming

        reclaiming._PERIOD = 0.01  # so that it runs in the midst of steps
        growth = serve(task, address)(STEPS)
        assert reclaiming.keep_reclaiming()
        return until(lambda: growth() < 250, explain=growth)

    assert cluster["worker:0"].run(measure, cluster["ps:0"].address)


@pytest.mark.parametrize("index", [1, 2], ids=["unknown build", "switched off"])
def test_a_tensorflow_that_is_left_alone_grows(cluster, index):
    def measure(task, address):
        from tfcluster.sync.rpc import reclaiming

        if task.index == 1:
            builds.TESTED.clear()
        else:
            os.environ["NO_TFCLUSTER_RECLAIM"] = "1"
        return reclaiming.keep_reclaiming(), serve(task, address)(STEPS)()

    reclaims, growth = cluster[f"worker:{index}"].run(measure, cluster[f"ps:{index}"].address)
    assert not reclaims
    assert growth > 400, "TensorFlow no longer leaks, and reclaiming.py can go"


@pytest.mark.parametrize(
    ("installed", "found"),
    [
        ({"tensorflow-2.22.1": ("pypi", 4)}, "pypi"),
        ({"tensorflow-2.22.1": ("vendor", 4)}, "vendor"),
        ({"tensorflow-2.22.1": ("pypi", 5)}, None),
        ({"tensorflow-2.22.1": ("pypi", 5), "tf_nightly-2.22.1": ("nightly", 4)}, "nightly"),
        ({"tensorflow-2.22.1": ("pypi", 4), "intel_tensorflow-2.22.1": ("vendor", 4)}, None),
        ({}, None),
    ],
    ids=["PyPI's", "rebuilt", "overwritten", "installed over", "one of two", "no wheel"],
)
def test_a_build_is_known_by_its_library_and_not_by_its_version(tmp_path, installed, found):
    (tmp_path / "tensorflow").mkdir()
    (tmp_path / "tensorflow" / builds.LIBRARY).write_text("code")
    for name, (digest, size) in installed.items():
        (tmp_path / f"{name}.dist-info").mkdir()
        record = f"a.py,,\r\ntensorflow/{builds.LIBRARY},sha256={digest},{size}\r\n"
        (tmp_path / f"{name}.dist-info/RECORD").write_text(record)
    assert builds.identify(tmp_path / "tensorflow") == found
