"""`task.share` where a test needs a cluster of its own: for a death, or for a setting."""

import os

import pytest
from training.small_model import (
    change_and_sync,
    share,
    share_in_order,
    train_large_variables,
    values,
)
from waiting import until

import tfcluster


@pytest.mark.tfcluster(ps=1, worker=2, timeouts={"sync": 3})
def test_a_wait_for_the_slowest_has_a_deadline_and_a_name(tf_cluster):
    share_in_order(tf_cluster, mode="async", staleness=0)
    with pytest.raises(
        tfcluster.TaskFailed, match=r"ClusterTimeout: worker:0 has waited .* worker:1"
    ):
        tf_cluster.run(change_and_sync, on="worker:0")


@pytest.mark.tfcluster(ps=1, worker={"replicas": 2, "restarts": 1})
def test_a_restarted_async_worker_rejoins_at_the_current_weights_and_is_waited_for(tf_cluster):
    share_in_order(tf_cluster, mode="async")
    tf_cluster.run(change_and_sync)
    (finishing,) = tf_cluster.submit(lambda task: task.shared.leave(wait=True), on="worker:0")
    tf_cluster.submit(lambda task: os._exit(1), on="worker:1")[0].exception(30)
    tf_cluster.run(share, mode="async", on="worker:1")
    assert tf_cluster.run(values, on="worker:1")[0][0] == 6
    tf_cluster.run(lambda task: (change_and_sync(task), task.shared.leave()), on="worker:1")
    finishing.result(30)
    assert tf_cluster.run(values, on="worker:0")[0][0] == 10


@pytest.mark.tfcluster(chief=1, ps=1, worker={"restarts": 1})
def test_a_restarted_worker_rejoins_a_parameter_server_strategy(tf_cluster, tmp_path):
    def train(task):
        import tensorflow as tf

        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        strategy = tf.distribute.ParameterServerStrategy(resolver)
        coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        with strategy.scope():
            count = tf.Variable(0)
        step = tf.function(lambda: count.assign_add(1))
        coordinator.schedule(step).fetch()
        (tmp_path / "begun").touch()
        until((tmp_path / "killed").exists)
        coordinator.schedule(step)
        coordinator.join()
        return count

    (call,) = tf_cluster.submit(train, on="chief")
    until((tmp_path / "begun").exists)
    tf_cluster.submit(lambda task: os._exit(1))[0].exception(30)
    (tmp_path / "killed").touch()
    assert call.result(120) == 2


@pytest.mark.parametrize(("mode", "transport"), [("sync", "auto"), ("async", "grpc")])
def test_large_variables_on_one_ps_keep_no_tie_to_the_memory_they_came_in(
    tf_cluster_factory, mode, transport
):
    with tf_cluster_factory(ps=1, worker=2, transport=transport) as cluster:
        found = cluster.run(train_large_variables, (160_000, 3, 200_001), mode=mode, timeout=120)
    assert found == [[4 if mode == "sync" else 8]] * 2
