import time

import psutil
import pytest

from tfcluster.system.addresses import port_of


@pytest.mark.tfcluster(chief=1, worker=2, ps=1, evaluator=1)
def test_parameter_server_strategy_works_from_a_function_on_the_chief(tf_cluster):
    def train(task):
        import tensorflow as tf

        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        strategy = tf.distribute.ParameterServerStrategy(resolver)
        coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        with strategy.scope():
            count = tf.Variable(0)
        step = tf.function(lambda: count.assign_add(1))
        for _ in range(20):
            coordinator.schedule(step)
        coordinator.join()
        return count, count.device

    ((count, device),) = tf_cluster.run(train, on="chief", timeout=120)
    assert count == 20
    assert device.startswith("/job:ps")
    # The strategy's own server is on the chief's port, which is the one that the agent watches.
    chief = tf_cluster["chief:0"]
    sockets = psutil.Process(chief.pid).net_connections()
    assert [each.laddr.port for each in sockets if each.status == "LISTEN"] == [
        port_of(chief.address)
    ]


@pytest.mark.tfcluster(worker={"replicas": 2, "server": False}, timeouts={"stop": 120})
def test_mirrored_strategy_works_beside_shared_state_and_does_not_delay_the_end(tf_cluster):
    def join(task):
        import tensorflow as tf

        task.variable("before", 0).assign_add(1)
        task.state["strategy"] = tf.distribute.MultiWorkerMirroredStrategy()

    def reduce(task):
        import tensorflow as tf

        strategy = task.state["strategy"]
        total = strategy.reduce("SUM", strategy.run(lambda: tf.constant(task.index + 1)), axis=None)
        task.barrier("b", via="server").wait()
        return total, task.variable("before").read(), list(task.cluster_spec)

    tf_cluster.run(join, timeout=120)
    assert tf_cluster.run(reduce, timeout=120) == [(3, 2, ["worker"])] * 2
    began = time.monotonic()
    tf_cluster.close()
    assert time.monotonic() - began < 100, "the strategy caught TERM, and the tasks stayed"
