"""The front end that both back ends share."""

import collections
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from tfcluster.errors import TFClusterError
from tfcluster.peers import RETURN_TIMEOUT, Peers, PeerState
from tfcluster.sync import Barrier, barrier
from tfcluster.sync.values import encoding


class Echo:
    def __init__(self, reply=None):
        self.reply, self.timeouts = reply, []

    def meet(self, name, members, value, timeout):
        self.timeouts.append(timeout)
        return [self.reply or value] * len(members)


def alone(backend=None, name="b"):
    return Barrier(backend or Echo(), name, ["worker:0"], "worker:0", 7)


def test_a_barrier_and_an_unused_state_import_neither_tensorflow_nor_numpy():
    script = """
import sys
from tfcluster.sync import SharedState, barrier
from tfcluster.sync.values import encoding
SharedState({"ps:0": "127.0.0.1:1"}, "worker:0").close()
encoding.decode(encoding.encode({"a": (1, b"x", [None])}))
print(sorted({"numpy", "tensorflow"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize(
    "value",
    [None, True, -(10**30), 1.5, float("inf"), "é\0\ud800", b"\xff\0", [], (), {}, ["list"],
     {1: [2, (3,)], (4, "x"): {b"k": None}}, np.float32(2), np.bool_(True), np.float64(1)],
    ids=ascii,
)  # fmt: skip
def test_values_keep_their_type(value):
    (back,) = alone().gather(value)
    assert back == value
    assert type(back) is type(value)


@pytest.mark.parametrize(
    "array",
    [np.arange(6).reshape(2, 3).T, np.zeros((0, 2)), np.array(3, ">i2"), np.array(["a", "bc"]),
     np.ones(2, ml_dtypes.bfloat16), np.array([1j])],
    ids=lambda array: str(array.dtype),
)  # fmt: skip
def test_arrays_keep_their_shape_and_dtype(array):
    np.testing.assert_array_equal(alone().gather(array)[0], array, strict=True)


def test_subclasses_arrive_as_their_base():
    point = collections.namedtuple("point", "x y")(1, 2)
    assert alone().gather(collections.OrderedDict(a=point)) == [{"a": (1, 2)}]


def test_tensors_arrive_as_numpy(start):
    def gather(task):
        import tensorflow as tf

        return alone().gather([tf.constant([1, 2]), tf.Variable(0.5)])

    ((vector, scalar),) = start(ps=1, worker=1, start_servers=False)["worker:0"].run(gather)
    assert (vector.tolist(), scalar) == ([1, 2], np.float32(0.5))


@pytest.mark.parametrize("value", [object(), {1}, [len], np.array([None])], ids=type)
def test_other_values_are_refused(value):
    with pytest.raises(TypeError, match="gather cannot send"):
        alone().gather(value)


def test_large_and_endless_values_are_refused():
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="contains itself"):
        alone().gather(endless)
    with pytest.raises(ValueError, match="shared variable"):
        alone().gather("x" * encoding.MAX_VALUE_BYTES)


@pytest.mark.parametrize(
    "reply",
    [pickle.dumps([1]), b'["array","|O",[1],"AAAAAAAAAAA="]', b"[]", b'["bytes"]', b"[" * 10**5],
    ids=lambda reply: repr(reply[:12]),
)
def test_what_a_server_returns_is_only_read_as_data(reply):
    with pytest.raises(TFClusterError, match='value of worker:0 at barrier "b" cannot be read'):
        alone(Echo(reply)).gather(1)


def test_the_caller_must_be_a_member():
    with pytest.raises(ValueError, match=r"ps:0 cannot wait .* members are worker:0"):
        Barrier(Echo(), "b", ["worker:0"], "ps:0", 1)


@pytest.mark.parametrize("name", ["", "a\0b", "x" * 513, 3], ids=lambda name: repr(name)[:9])
def test_bad_names_are_refused(name):
    with pytest.raises((TypeError, ValueError), match="barrier's name"):
        alone(name=name)


@pytest.mark.parametrize("timeout", [-1, float("nan"), "5s", True])
def test_bad_timeouts_are_refused(timeout):
    with pytest.raises((TypeError, ValueError), match="A timeout must be"):
        alone().wait(timeout)


def test_no_timeout_means_the_default():
    backend = Echo()
    for timeout in (None, 0, np.float32(2)):
        alone(backend).wait(timeout)
    assert backend.timeouts == [7, 0, 2]


RAISED = PeerState(gone=True, departures=1)
DEAD = PeerState(alive=False, gone=True, departures=1)


@pytest.mark.parametrize(
    ("before", "now", "waited", "left"),
    [
        (PeerState(), PeerState(), 99, False),
        (PeerState(), RAISED, 0, True),
        (PeerState(), PeerState(attempt=1, departures=1), 0, True),
        (DEAD, DEAD, 0, True),
        (RAISED, RAISED, 0, False),
        (RAISED, RAISED, RETURN_TIMEOUT, True),
        (RAISED, PeerState(departures=1), 99, False),
    ],
)
def test_who_counts_as_having_left(before, now, waited, left):
    assert barrier.has_left(before, now, waited) is left


def test_a_break_gives_the_cause_and_the_log():
    peers = Peers()
    peers.update("worker:2", PeerState(reason="was killed by SIGKILL", log="logs/worker-2.log"))
    assert str(barrier.broken_error("epoch", 0.42, ["worker:2"], peers)) == (
        'Barrier "epoch" broke after 0.4 s: worker:2 was killed by SIGKILL before it arrived. '
        "Log: logs/worker-2.log"
    )
