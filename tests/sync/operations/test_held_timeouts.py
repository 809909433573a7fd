"""While a task is in the debugger, no wait on another task runs out."""

import fcntl
import os
import threading
import time

import pytest
from sync.harness import Cluster, outcome
from waiting import until

from tfcluster.errors import TFClusterError

TIMEOUT = 0.5
HELD_FOR = 3.5  # beyond every grace that a server or an initializer gets


def counters_of(task):
    from tfcluster.training.context import TrainingContext
    from tfcluster.training.round_counters import RoundCounters

    members, unused = ["worker:0", "worker:1"], [None] * 3
    return RoundCounters(
        TrainingContext(task.name, "m", members, task.state.peers, TIMEOUT, task.variable, *unused)
    )


def save(task):
    from tfcluster.checkpoints.saving import save

    save(task.state, task.folder, None)


def enter_lock(task):
    with task.lock("taken", TIMEOUT):
        pass


WAITS = {
    "barrier": lambda task: task.barrier("met").wait(TIMEOUT),
    "lock": enter_lock,
    "variable": lambda task: task.variable("absent"),
    "claim": lambda task: task.variable("claimed"),
    "staleness": lambda task: task.counters.await_slowest(-1),
    "finish": lambda task: task.counters.await_end(0),
    "folder": save,
}


def get_in_the_way(task, folder):
    task.lock("taken").__enter__()
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    begun = threading.Event()

    def never():
        begun.set()
        threading.Event().wait()

    threading.Thread(target=task.variable, args=["claimed", never], daemon=True).start()
    begun.wait()


def begin(task, waits):
    """Holds the clock, starts the waits, and returns those that have ended all the same."""
    task.ended = {}
    task.state.peers.clock.hold(True)

    def wait(name):
        task.ended[name] = outcome(task, waits[name])

    threads = [threading.Thread(target=wait, args=[name], daemon=True) for name in waits]
    for thread in threads:
        thread.start()
    time.sleep(HELD_FOR)  # the passing of time is the point
    return task.ended


def release(task, count):
    task.state.peers.clock.hold(False)
    until(lambda: len(task.ended) == count)
    return task.ended


def hurry(task, folder=None):
    task.folder, task.counters = folder, counters_of(task)
    task.large = task.variable("large", shape=[300_000], dtype="float32")
    task.state.timeout = task.state._client.servers.timeout = TIMEOUT


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster(ps=2)
    yield cluster
    cluster.close()


def test_waits_on_a_task_run_out_only_after_the_hold(cluster, tmp_path):
    waiter, other = cluster.clients
    other.run(get_in_the_way, tmp_path)
    waiter.run(hurry, tmp_path)
    assert waiter.run(begin, WAITS) == {}
    errors = waiter.run(release, len(WAITS))
    assert all(isinstance(error, TFClusterError) for error in errors.values()), errors
    for name in ["barrier", "lock", "claim", "staleness", "finish"]:
        assert "worker:1" in str(errors[name])


def test_calls_on_a_stopped_server_outlast_the_hold_and_count_once(cluster):
    def newcomer(task):
        from tfcluster.sync import SharedState

        # Its sessions' own timeouts pass several times during the hold.
        state = SharedState(task.state.servers, task.name, 0, task.state.peers, TIMEOUT)
        return int(state.variable("counter", 0).fetch_add(1))

    def shorten_grace(task):
        from tfcluster.sync.rpc import watching

        watching.GRACE = 0.2

    def finish(task):
        until(lambda: len(task.ended) == 2)
        return task.ended, set(task.large.read().tolist())

    waiter = cluster["worker:0"]
    waiter.run(hurry)
    waiter.run(shorten_grace)
    cluster["ps:1"].pause()
    waits = {"incarnation check": newcomer, "update": lambda task: task.large.assign_add(1)}
    assert waiter.run(begin, waits) == {}
    cluster["ps:1"].resume()
    assert waiter.run(finish) == ({"incarnation check": 0, "update": None}, {1.0})


def test_a_held_deadline_that_is_nearly_over_does_not_make_its_waiter_spin(cluster):
    def sleep_time(task):
        task.state.peers.clock.hold(True)
        return task.state._open().servers.deadline(0.001).sleep_time(1.0)

    assert cluster["worker:1"].run(sleep_time) == 1.0
