import os
import time

import numpy as np
import pytest
from waiting import until

import tfcluster


def variables(task, **options):
    """A weight, a statistic and a counter, each starting at this worker's index."""
    import tensorflow as tf

    task.weight = tf.Variable([float(task.index)] * 3, name="weight")
    task.statistic = tf.Variable(float(task.index), trainable=False)
    task.counter = tf.Variable(task.index)
    task.shared = task.share([task.weight, task.statistic, task.counter], **options)


def values(task):
    return float(task.weight[0]), float(task.statistic), int(task.counter)


def change_and_sync(task):
    task.weight.assign_add([2.0 * (task.index + 1)] * 3)
    task.statistic.assign_add(2.0 * (task.index + 1))
    task.shared.sync()


def begin(cluster, **options):
    cluster.run(variables, on="worker:0", **options)
    cluster.run(
        variables, on=[task.name for task in cluster if task.job == "worker"][1:], **options
    )


@pytest.mark.parametrize(("mode", "weight"), [("sync", 3), ("async", 6)])
def test_weights_are_averaged_or_summed_and_statistics_always_averaged(tf_cluster, mode, weight):
    begin(tf_cluster, mode=mode)
    assert tf_cluster.run(values) == [(0, 0, 0), (0, 0, 1)]
    tf_cluster.run(change_and_sync)
    tf_cluster.run(lambda task: task.shared.pull())
    assert tf_cluster.run(values) == [(weight, 3, 0), (weight, 3, 1)]


def test_many_small_tensors_of_any_float_travel_as_one(tf_cluster):
    def share(task):
        import tensorflow as tf

        kinds = [tf.float16, tf.bfloat16, tf.float32, tf.float64] * 25
        many = [tf.Variable(tf.zeros([n % 3, 2], kind)) for n, kind in enumerate(kinds)]
        shared = task.share(many + many[:5])
        for variable in many:
            variable.assign(tf.ones_like(variable) * task.index)
        shared.sync()
        found = np.concatenate([variable.numpy().astype(float).ravel() for variable in many])
        return set(found), task.variable("model").shape == found.shape

    assert tf_cluster.run(share) == [({0.5}, True)] * 2


def test_a_model_that_differs_is_refused_by_the_variables_name(tf_cluster):
    def share(task, shapes, **options):
        import tensorflow as tf

        model = [tf.Variable(tf.zeros(shape), name=f"layer{i}") for i, shape in enumerate(shapes)]
        task.share(model, **options)

    for number, (shapes, options, text) in enumerate(
        [
            ([[2], [4, 3]], {}, r'"layer1:0" is float32 \[4, 3\], and not float32 \[3, 4\]'),
            ([[2]], {}, "lacks variable layer1:0"),
            ([[2], [3, 4], []], {}, 'further variable "layer2:0"'),
            ([[2], [3, 4]], {"mode": "async"}, 'mode is "async"'),
            ([], {}, "Build the model first"),
            ([[2]], {"staleness": 1}, 'needs mode="async"'),
        ]
    ):
        tf_cluster.run(share, [[2], [3, 4]], name=f"m{number}", on="worker:0")
        with pytest.raises(tfcluster.TaskFailed, match=text):
            tf_cluster.run(share, shapes, name=f"m{number}", on="worker:1", **options)


def test_async_never_waits_even_for_a_frozen_worker(tf_cluster):
    begin(tf_cluster, mode="async")
    tf_cluster["worker:1"].pause()
    tf_cluster.run(
        lambda task: [change_and_sync(task) for _ in range(20)], on="worker:0", timeout=60
    )
    assert tf_cluster.run(values, on="worker:0")[0][0] == 40


@pytest.mark.tfcluster(ps=1, worker=3)
def test_staleness_bounds_the_lead_until_the_slowest_leaves(tf_cluster):
    def train(task):
        variables(task, mode="async", staleness=2)
        slowest, leads = task.variable("slowest", 0), []
        for number in range(1, 11 if task.index == 2 else 31):
            if task.index == 2:
                time.sleep(0.05)
                slowest.assign(number)
            task.shared.sync()
            leads.append(number - slowest.read())
        task.shared.leave()
        return leads

    *fast, _ = tf_cluster.run(train, timeout=120)
    assert [max(leads[:12]) for leads in fast] == [2, 2]
    assert [leads[-1] for leads in fast] == [20, 20]


@pytest.mark.tfcluster(ps=1, worker=2, timeouts={"sync": 3})
def test_a_wait_for_the_slowest_has_a_deadline_and_a_name(tf_cluster):
    begin(tf_cluster, mode="async", staleness=0)
    with pytest.raises(
        tfcluster.TaskFailed, match=r"ClusterTimeout: worker:0 has waited .* worker:1"
    ):
        tf_cluster.run(change_and_sync, on="worker:0")


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.tfcluster(ps=1, worker=3, evaluator=1)
def test_workers_leave_one_by_one_and_no_change_is_lost(tf_cluster, mode):
    def train(task):
        for _ in range(2 * task.index):
            task.weight.assign_add([1.0] * 3)
            task.shared.sync()
        task.weight.assign_add(
            [float(task.index == 2)] * 3
        )  # and this one is only pushed by leaving
        task.shared.leave(wait=True)
        with pytest.raises(tfcluster.TFClusterError, match="has left"):
            task.shared.sync()
        return float(task.weight[0])

    begin(tf_cluster, mode=mode)
    final = {"sync": 5, "async": 7}[mode]
    assert tf_cluster.run(train, timeout=120) == [final] * 3
    assert tf_cluster.run(lambda task: (variables(task), values(task))[1][0], on="evaluator") == [
        final
    ]


def test_a_death_breaks_a_synchronous_round_and_calls_out_of_step_are_named(tf_cluster):
    begin(tf_cluster)
    with pytest.raises(
        tfcluster.TaskFailed, match=r"worker:0 called sync\(\), worker:1 called mean"
    ):
        tf_cluster.run(
            lambda task: task.shared.mean([task.weight]) if task.index else task.shared.sync()
        )
    with pytest.raises(tfcluster.TaskFailed, match="Gradient 1 is None on worker:1, but float32"):
        tf_cluster.run(lambda task: task.shared.mean([1.0, None if task.index else 1.0]))
    (call,) = tf_cluster.submit(change_and_sync, on="worker:0")
    tf_cluster["worker:1"].kill()
    assert "BarrierBroken" in str(call.exception(30))


@pytest.mark.tfcluster(ps=1, worker={"replicas": 2, "restarts": 1})
def test_a_restarted_async_worker_rejoins_at_the_current_weights_and_is_waited_for(tf_cluster):
    begin(tf_cluster, mode="async")
    tf_cluster.run(change_and_sync)
    (finishing,) = tf_cluster.submit(lambda task: task.shared.leave(wait=True), on="worker:0")
    tf_cluster.submit(lambda task: os._exit(1), on="worker:1")[0].exception(30)
    tf_cluster.run(variables, mode="async", on="worker:1")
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


@pytest.mark.parametrize(
    ("mode", "sizes", "settings"),
    [
        ("sync", (160_000, 3, 200_001), {"ps": 1}),
        ("async", (160_000, 3, 200_001), {"ps": 2}),
        ("async", (160_000, 3, 200_001), {"ps": 1, "transport": "grpc"}),
        ("sync", (100_000, 3), {"ps": 2}),
    ],
)
def test_large_variables_keep_no_tie_to_the_memory_they_came_in(
    tf_cluster_factory, mode, sizes, settings
):
    def train(task):
        import tensorflow as tf

        model = [tf.Variable(tf.zeros([size])) for size in sizes]
        shared, earlier = task.share(model, mode=mode), []
        for _ in range(4):
            for variable in model:
                variable.assign_add(tf.ones_like(variable))
            shared.sync()
            earlier += [(tensor, float(tensor[0])) for tensor in map(tf.convert_to_tensor, model)]
        shared.leave(wait=True)
        assert all(set(tensor.numpy()) == {value} for tensor, value in earlier)
        return set(np.concatenate(model))

    with tf_cluster_factory(worker=2, **settings) as cluster:
        assert cluster.run(train, timeout=120) == [{4 if mode == "sync" else 8}] * 2


def test_masks_and_negative_statistics_are_left_as_they_are(tf_cluster):
    def train(task):
        import tensorflow as tf

        fixed = tf.Variable([0, -np.inf, -0.5], trainable=False, name="covariance")
        task.share([fixed, tf.Variable(1.0)]).sync()
        return fixed.numpy().tolist()

    assert tf_cluster.run(train) == [[0, -np.inf, -0.5]] * 2


def test_a_worker_that_raised_is_not_waited_for(tf_cluster):
    begin(tf_cluster, mode="async")
    (finishing,) = tf_cluster.submit(lambda task: task.shared.leave(wait=True), on="worker:0")
    tf_cluster.submit(lambda task: 1 / 0, on="worker:1")
    assert finishing.exception(30) is None


def test_restored_weights_of_another_model_are_refused_by_name(tf_cluster_factory, tmp_path):
    def share(task, shape):
        import tensorflow as tf

        task.share([tf.Variable(tf.zeros(shape), name="kernel")])

    with tf_cluster_factory(worker=1, checkpoint={"dir": tmp_path / "lr[0.1]"}) as cluster:
        cluster.run(share, [2, 3])
    with (
        tf_cluster_factory(worker=1, checkpoint={"dir": tmp_path / "lr[0.1]"}) as cluster,
        pytest.raises(tfcluster.TaskFailed, match=r'checkpoint: its variable "kernel:0" is'),
    ):
        cluster.run(share, [3, 2])
