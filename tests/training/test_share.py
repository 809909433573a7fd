"""`task.share`. All tests use one cluster, each with a model name of its own."""

import time

import numpy as np
import pytest
from training.small_model import (
    change_and_sync,
    share,
    share_in_order,
    train_large_variables,
    values,
)

import tfcluster

ALL_THREE = ["chief", "worker"]


@pytest.fixture(scope="module")
def cluster(tf_cluster_factory):
    with tf_cluster_factory(ps=2, chief=1, worker=2, evaluator=1) as cluster:
        yield cluster


@pytest.fixture
def name(request):
    return request.node.name


@pytest.fixture
def pair(name):
    """The arguments for a model that the two workers share without the chief."""
    return {"name": name, "among": "worker"}


@pytest.mark.parametrize(("mode", "weight"), [("sync", 3), ("async", 6)])
def test_weights_are_averaged_or_summed_and_statistics_always_averaged(cluster, pair, mode, weight):
    share_in_order(cluster, mode=mode, **pair)
    assert cluster.run(values) == [(0, 0, 0), (0, 0, 1)]
    cluster.run(change_and_sync)
    cluster.run(lambda task: task.shared.pull())
    assert cluster.run(values) == [(weight, 3, 0), (weight, 3, 1)]


def test_many_small_tensors_of_any_float_travel_as_one(cluster):
    def train(task):
        import tensorflow as tf

        kinds = [tf.float16, tf.bfloat16, tf.float32, tf.float64] * 6
        many = [tf.Variable(tf.zeros([n % 3, 2], kind)) for n, kind in enumerate(kinds)]
        shared = task.share(many + many[:5], among="worker")
        for variable in many:
            variable.assign(tf.ones_like(variable) * task.index)
        shared.sync()
        found = np.concatenate([variable.numpy().astype(float).ravel() for variable in many])
        return set(found), task.variable("model").shape == found.shape

    assert cluster.run(train) == [({0.5}, True)] * 2


@pytest.mark.parametrize(
    ("shapes", "options", "text"),
    [
        ([[2], [4, 3]], {}, r'"layer1:0" is float32 \[4, 3\], and not float32 \[3, 4\]'),
        ([[2]], {}, "lacks variable layer1:0"),
        ([[2], [3, 4], []], {}, 'further variable "layer2:0"'),
        ([[2], [3, 4]], {"mode": "async"}, 'mode is "async"'),
        ([], {}, "Build the model first"),
        ([[2]], {"staleness": 1}, 'needs mode="async"'),
    ],
    ids=["shape", "fewer", "more", "mode", "empty", "staleness"],
)
def test_a_model_that_differs_is_refused_by_the_variables_name(
    cluster, pair, shapes, options, text
):
    def share_layers(task, shapes, **options):
        import tensorflow as tf

        model = [tf.Variable(tf.zeros(shape), name=f"layer{i}") for i, shape in enumerate(shapes)]
        task.share(model, **pair, **options)

    cluster.run(share_layers, [[2], [3, 4]], on="worker:0")
    with pytest.raises(tfcluster.TaskFailed, match=text):
        cluster.run(share_layers, shapes, on="worker:1", **options)


def test_async_never_waits_even_for_a_frozen_worker(cluster, pair):
    share_in_order(cluster, mode="async", **pair)
    cluster["worker:1"].pause()
    try:
        cluster.run(
            lambda task: [change_and_sync(task) for _ in range(20)], on="worker:0", timeout=60
        )
    finally:
        cluster["worker:1"].resume()
    assert cluster.run(values, on="worker:0")[0][0] == 40


def test_staleness_bounds_the_lead_until_the_slowest_leaves(cluster, name):
    def train(task):
        share(task, name=name, mode="async", staleness=2)
        slowest, leads = task.variable("slowest", 0), []
        for number in range(1, 11 if task.rank == 2 else 31):
            if task.rank == 2:
                time.sleep(0.05)
                slowest.assign(number)
            task.shared.sync()
            leads.append(number - slowest.read())
        task.shared.leave()
        return leads

    *fast, _ = cluster.run(train, on=ALL_THREE, timeout=120)
    assert [max(leads[:12]) for leads in fast] == [2, 2]
    assert [leads[-1] for leads in fast] == [20, 20]


@pytest.mark.parametrize(("mode", "final"), [("sync", 5), ("async", 7)])
def test_workers_leave_one_by_one_and_no_change_is_lost(cluster, name, mode, final):
    def train(task):
        for _ in range(2 * task.rank):
            task.weight.assign_add([1.0] * 3)
            task.shared.sync()
        task.weight.assign_add([float(task.rank == 2)] * 3)  # only leaving pushes this one
        task.shared.leave(wait=True)
        with pytest.raises(tfcluster.TFClusterError, match="has left"):
            task.shared.sync()
        return float(task.weight[0])

    share_in_order(cluster, name=name, mode=mode)
    cluster.run(share, name=name, mode=mode, on="chief")
    assert cluster.run(train, on=ALL_THREE, timeout=120) == [final] * 3
    cluster.run(share, name=name, on="evaluator")
    assert cluster.run(values, on="evaluator")[0][0] == final


def test_calls_that_are_out_of_step_are_named(cluster, pair):
    share_in_order(cluster, **pair)
    with pytest.raises(
        tfcluster.TaskFailed, match=r"worker:0 called sync\(\), worker:1 called mean"
    ):
        cluster.run(
            lambda task: task.shared.mean([task.weight]) if task.index else task.shared.sync()
        )
    with pytest.raises(tfcluster.TaskFailed, match="Gradient 1 is None on worker:1, but float32"):
        cluster.run(lambda task: task.shared.mean([1.0, None if task.index else 1.0]))


@pytest.mark.parametrize(
    ("mode", "sizes", "final"), [("async", (160_000, 3, 200_001), 8), ("sync", (100_000, 3), 4)]
)
def test_large_variables_on_two_ps_keep_no_tie_to_the_memory_they_came_in(
    cluster, pair, mode, sizes, final
):
    assert (
        cluster.run(train_large_variables, sizes, mode=mode, timeout=120, **pair) == [[final]] * 2
    )


def test_masks_and_negative_statistics_are_left_as_they_are(cluster, pair):
    def train(task):
        import tensorflow as tf

        fixed = tf.Variable([0, -np.inf, -0.5], trainable=False, name="covariance")
        task.share([fixed, tf.Variable(1.0)], **pair).sync()
        return fixed.numpy().tolist()

    assert cluster.run(train) == [[0, -np.inf, -0.5]] * 2


def test_the_ps_never_holds_a_part_of_a_round(cluster, pair):
    def train(task):
        import tensorflow as tf

        weights, stop = tf.Variable([0.0, 0.0]), task.variable("stop", 0)
        shared = task.share([weights], **pair)
        while not any(task.gather("stop", bool(stop.read()), among="worker")):
            weights.assign_add(2 * np.eye(2, dtype="float32")[task.index])
            shared.sync()

    def watch(task):
        weights, seen = task.variable(pair["name"]), set()
        while len(seen) < 40:
            seen.add(tuple(weights.read()))
        task.variable("stop", 0).assign(1)
        return seen

    calls = cluster.submit(train)
    (seen,) = cluster.run(watch, on="evaluator", timeout=60)
    assert [call.exception(30) for call in calls] == [None, None]
    assert all(first == second for first, second in seen)


def test_a_worker_that_raised_is_not_waited_for(cluster, pair):
    share_in_order(cluster, mode="async", **pair)
    (finishing,) = cluster.submit(lambda task: task.shared.leave(wait=True), on="worker:0")
    cluster.submit(lambda task: 1 / 0, on="worker:1")
    assert finishing.exception(30) is None


def test_a_death_breaks_a_synchronous_round(cluster, pair):
    share_in_order(cluster, **pair)
    (call,) = cluster.submit(change_and_sync, on="worker:0")
    cluster["worker:1"].kill()
    try:
        assert "BarrierBroken" in str(call.exception(30))
    finally:
        cluster["worker:1"].restart()
