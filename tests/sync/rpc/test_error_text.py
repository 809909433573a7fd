"""TensorFlow raises UnicodeDecodeError in place of an error whose text is not UTF-8."""

import numpy as np
import pytest
from sync.harness import Cluster, outcome, run_plan, use_session_run

from tfcluster.errors import PeerLost, StepFailed


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster(worker=4)
    yield cluster
    cluster.close()


def unreadable_file():
    import tensorflow as tf

    return [], [tf.raw_ops.ReadFile(filename=b"/nonexistent/caf\xe9")]


def garble(task, local, after, text=b"\xff"):
    """Makes the steps of the relay's sessions, or of the others, fail after some have run."""
    import tensorflow as tf

    use_session_run()
    run, steps = tf.compat.v1.Session.run, []

    def failing(session, *arguments):
        if local == bool(session._config.cluster_def.job):
            steps.append(session)
            if len(steps) > after:
                text.decode()
        return run(session, *arguments)

    tf.compat.v1.Session.run = failing
    return steps


def test_a_real_one_becomes_our_error_with_its_text(cluster):
    error = cluster["worker:0"].run(outcome, run_plan, unreadable_file)
    assert isinstance(error, StepFailed)
    assert "ps:0" in str(error)
    assert r"caf\xe9" in str(error)


@pytest.mark.parametrize(("worker", "after"), [("worker:1", 0), ("worker:2", 1)])
def test_the_relay_gives_way_to_the_slow_path(cluster, worker, after):
    def move(task):
        steps = garble(task, True, after)
        value = task.variable(task.name, np.arange(300_000)).read()
        return len(steps) > after, np.array_equal(value, np.arange(300_000))

    assert cluster[worker].run(move) == (True, True)


def test_a_lost_server_is_still_recognized(cluster):
    def read(task):
        steps = garble(task, False, 10**6, b"\xff Socket closed {grpc_status:14}")
        variable = task.variable("v", 0)
        steps += [None] * 10**6
        variable.read()

    error = cluster["worker:3"].run(outcome, read)
    assert isinstance(error, PeerLost)
    assert "cannot be reached" in str(error)
