"""A test file to copy. It needs no setup: pytest examples/test_with_cluster.py"""

import pytest

import tfcluster


def count(task, step):
    hits = task.variable("hits", 0)
    hits.assign_add(step)
    task.barrier("counted").wait(timeout=30)
    return int(hits.read())


@pytest.mark.tfcluster(ps=1, worker=3)
def test_every_update_arrives(tf_cluster):
    assert tf_cluster.run(count, 2) == [6, 6, 6]


@pytest.mark.tfcluster(ps=1, worker=2)
def test_a_dead_worker_is_named_and_can_come_back(tf_cluster):
    def meet(task):
        try:
            task.barrier("start").wait()
        except tfcluster.BarrierBroken as error:
            return error.missing
        return []

    tf_cluster["worker:1"].kill()
    assert tf_cluster.run(meet, on="worker:0") == [["worker:1"]]
    tf_cluster["worker:1"].restart()
    assert tf_cluster.run(meet) == [[], []]


@pytest.fixture(scope="module")
def shared_cluster(tf_cluster_factory):
    """One cluster for all the tests of this file that ask for it."""
    with tf_cluster_factory(worker=2) as cluster:
        yield cluster


def test_asserts_work_inside_a_task(shared_cluster):
    def check(task):
        assert task.gather("names", task.name) == ["worker:0", "worker:1"]

    shared_cluster.run(check)
