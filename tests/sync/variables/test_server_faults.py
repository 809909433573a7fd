"""Variables when servers die, freeze or come back."""

import time

import numpy as np
import pytest
from effort import scaled
from sync.harness import outcome, set_timeout
from waiting import TIMEOUT, until

from tfcluster.errors import PeerLost, TFClusterError

SIZE = 140_000


def open_both(task):
    task.small = task.variable("small", 0)
    task.large = task.variable("large", shape=[SIZE], dtype="float32")
    task.small.assign_add(0)
    task.large.assign_add(0)
    return np.unique(task.large.read()).tolist()


USES = {
    "read": lambda task: task.large.read(),
    "write": lambda task: task.large.assign_add(1),
    "gather": lambda task: task.large.gather([0, SIZE - 1]),
}


def is_lost(error, task, words=""):
    return isinstance(error, PeerLost) and error.task == task and words in str(error)


@pytest.mark.parametrize(("fault", "victim"), [("pause", 0), ("pause", 1), ("kill", 1)])
def test_a_silent_server_is_named_at_the_timeout(reuse, fault, victim):
    cluster = reuse(ps=2, worker=3, peer_updates=False)
    cluster.run(open_both)
    cluster.run(set_timeout, 2)
    getattr(cluster.ps[victim], fault)()
    pairs = zip(cluster.clients, USES.values(), strict=True)
    errors = [call.result(8) for call in [client.submit(outcome, use) for client, use in pairs]]
    assert all(is_lost(error, f"ps:{victim}") for error in errors), errors
    if fault == "pause":
        cluster.ps[victim].resume()
        cluster.run(set_timeout, TIMEOUT)
        assert cluster.run(open_both) == [[0]] * 3


@pytest.mark.parametrize("victim", ["ps:0", "ps:1"])
def test_a_dead_server_is_named_within_two_seconds(reuse, victim):
    cluster = reuse(ps=2, worker=3)
    cluster.run(open_both)
    cluster[victim].pause()
    calls = [
        client.submit(outcome, use)
        for client, use in zip(cluster.clients, USES.values(), strict=True)
    ]
    killed = time.monotonic()
    cluster[victim].kill()
    errors = [call.result() for call in calls]
    assert time.monotonic() - killed < 2
    assert all(is_lost(error, victim, "was killed by SIGKILL") for error in errors), errors


def test_ctrl_c_ends_a_call_on_a_frozen_server(reuse, tmp_path):
    def read(task):
        (tmp_path / "reading").touch()
        task.small.read()

    cluster = reuse(worker=1)
    cluster.run(open_both)
    cluster["ps:0"].pause()
    call = cluster["worker:0"].submit(outcome, read)
    until((tmp_path / "reading").exists)
    cluster["worker:0"].interrupt()
    assert isinstance(call.result(2), KeyboardInterrupt)


@pytest.mark.parametrize(
    ("victim", "peer_updates"),
    [("ps:0", False), ("ps:1", True), *scaled([], [("ps:0", True), ("ps:1", False)])],
)
def test_a_restarted_server_is_not_taken_for_the_old_one(start, victim, peer_updates):
    cluster = start(ps=2, peer_updates=peer_updates)
    old, newcomer = cluster.clients
    old.run(open_both)
    cluster[victim].restart()
    errors = [newcomer.run(outcome, open_both)]
    errors += [old.run(outcome, use) for use in [USES["gather"], *USES.values(), open_both]]
    assert all(is_lost(error, victim, "was restarted") for error in errors), errors


def test_a_restore_that_lost_a_server_blocks_no_variable_on_another(reuse):
    def restore(task):
        task.state.assign_all({f"v{number}": np.array(number) for number in range(4)}, {})

    cluster = reuse(ps=2, worker=1)
    cluster.run(open_both)
    cluster["ps:1"].kill()
    assert is_lost(cluster["worker:0"].run(outcome, restore), "ps:1")
    assert cluster.run(lambda task: task.small.read()) == [0]


def test_a_peer_update_reveals_the_restart_of_the_only_server(start):
    cluster = start()
    cluster["worker:0"].run(open_both)
    cluster["ps:0"].restart()
    assert is_lost(cluster["worker:1"].run(outcome, open_both), "ps:0", "was restarted")


def test_a_new_attempt_of_the_whole_cluster_starts_afresh(start):
    cluster = start()
    cluster["ps:0"].announce(attempt=1)
    assert cluster.run(open_both) == [[0], [0]]
    cluster["ps:0"].depart("raised ValueError: x", alive=True)
    assert cluster.run(open_both) == [[0], [0]]


def test_tasks_that_disagree_on_the_servers_are_told(reuse):
    def with_one_server(task):
        from tfcluster.sync import SharedState

        SharedState({"ps:0": task.state.servers["ps:0"]}, task.name).variable("small")

    cluster = reuse(ps=2)
    cluster["worker:0"].run(open_both)
    error = cluster["worker:1"].run(outcome, with_one_server)
    assert type(error) is TFClusterError
    assert "shares it with ps:0, ps:1" in str(error)
