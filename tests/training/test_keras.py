"""Keras under `mean` and `Sync`. All tests use one cluster, each with a model name of its own."""

from unittest import mock

import numpy as np
import pytest
from fit.comparison import logged

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 8, 4)).astype("float32"), RNG.integers(3, size=(12, 8))


@pytest.fixture(scope="module")
def cluster(tf_cluster_factory):
    with tf_cluster_factory(ps=2, chief=1, worker=2) as cluster:
        yield cluster


@pytest.fixture
def name(request):
    return request.node.name


def model_of(seed, *middle, built=True):
    import keras

    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(5, "tanh"), *middle, keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input([4]), *layers] if built else layers)
    model.compile(keras.optimizers.SGD(0.3), keras.losses.SparseCategoricalCrossentropy(True))
    return model


def weights_of(model):
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


@pytest.mark.parametrize("in_graph", [False, True], ids=["eager", "tf.function"])
def test_mean_with_adam_matches_one_process_on_the_joined_batch(cluster, name, in_graph):
    def train(task, together):
        import keras
        import tensorflow as tf

        model, optimizer = model_of(0), keras.optimizers.Adam(0.05)
        optimizer.build(model.trainable_variables)
        shared = together and task.share(model.variables, name, among="worker")

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = model.loss(y, model(x))
            gradients = tape.gradient(loss, model.trainable_variables)
            optimizer.apply(shared.mean([*gradients, None])[:-1] if shared else gradients)

        step = tf.function(step) if in_graph else step
        for number, (x, y) in enumerate(zip(X, Y, strict=True)):
            if together and number < 9:
                x, y = x[task.index :: 2], y[task.index :: 2]
            elif together and task.index == 1:
                break  # out of data, and worker:0 goes on alone
            step(x, y)
        if shared:
            shared.leave(wait=True)
        return weights_of(model)

    (alone,) = cluster.run(train, False, on="worker:0")
    for weights in cluster.run(train, True, timeout=120):
        np.testing.assert_allclose(weights, alone, atol=1e-4)


def test_the_callback_with_sgd_matches_one_process_on_the_joined_batch(cluster, name):
    def fit(task, together):
        import tfcluster

        model, share = model_of(0), slice(task.index, None, 2) if together else slice(None)
        x, y = X[:, share], Y[:, share]
        callbacks = [tfcluster.keras.Sync(name=name, among="worker")] if together else []
        model.fit(x.reshape(-1, 4), y.ravel(), x.shape[1], 2, 0, callbacks, shuffle=False)
        return weights_of(model)

    (alone,) = cluster.run(fit, False, on="worker:0")
    for weights in cluster.run(fit, True, timeout=120):
        np.testing.assert_allclose(weights, alone, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"every": 3},
        pytest.param({"mode": "async"}, marks=pytest.mark.thorough),
        {"mode": "async", "staleness": 1},
    ],
    ids=["every 3", "async", "staleness"],
)
def test_all_end_with_the_same_weights_whoever_stops_early(cluster, name, options):
    def fit(task):
        import keras

        import tfcluster

        middle = keras.layers.BatchNormalization(), keras.layers.Dropout(0.1, seed=task.rank)
        model, found = model_of(task.rank, *middle, built=task.rank > 0), []
        stop = keras.callbacks.EarlyStopping("loss", min_delta=99, restore_best_weights=True)
        callbacks = [stop] * (task.rank == 2) + [tfcluster.keras.Sync(name=name, **options)]
        x, y = X[: 4 + 3 * task.rank].reshape(-1, 4), Y[: 4 + 3 * task.rank].ravel()
        for _ in range(2):
            epochs = model.fit(x, y, 8, 3, 0, callbacks).epoch
            found.append(weights_of(model))
        seed = middle[1].seed_generator.state.numpy()[0]
        return np.array(found), len(epochs), seed

    weights, epochs, seeds = zip(
        *cluster.run(fit, on=["chief", "worker"], timeout=200), strict=True
    )
    assert epochs[:2] == (3, 3)
    assert epochs[2] < 3
    assert np.isfinite(weights).all()
    assert not np.array_equal(*weights[0])
    assert all(np.array_equal(each, weights[0]) for each in weights)
    assert len(set(seeds)) == 3


def test_weights_that_are_set_at_the_end_are_averaged_and_a_later_fit_starts_from_its_own(cluster):
    def fit(task):
        import keras

        import tfcluster

        def fill(value):
            model.set_weights([np.full_like(weight, value) for weight in model.get_weights()])

        def restore_best(logs):
            task.barrier("trained", "worker").wait()
            sync._session._weights.pull()
            task.barrier("pulled", "worker").wait()
            fill(task.index + 1)

        model, sync = model_of(0), tfcluster.keras.Sync("async", every=5, among="worker")
        best = keras.callbacks.LambdaCallback(on_train_end=restore_best)
        model.fit(X[0], Y[0], 2, 3, 0, [best, sync])
        averaged = weights_of(model)
        fill(7 + task.index)
        model.optimizer.learning_rate = 0.0
        model.fit(X[0], Y[0], 2, 1, 0, [sync])
        return averaged, weights_of(model), task.variable("model").read()

    for averaged, second, on_the_ps in cluster.run(fit, timeout=120):
        np.testing.assert_allclose(averaged, 1.5, atol=1e-5)
        assert set(second) == set(on_the_ps) == {7}


def test_every_counts_batches_and_layers_that_are_built_late_are_shared(cluster, name):
    def fit(task):
        import keras

        import tfcluster
        from tfcluster.training.session import TrainingSession

        class Model(keras.Model):
            def __init__(self):
                super().__init__()
                self.early, self.late = keras.layers.Dense(2), keras.layers.Dense(3)

            def build(self, shape):
                self.early.build(shape)

            def call(self, x):
                return self.late(self.early(x))

        model, sync = Model(), tfcluster.keras.Sync(every=4, name=name, among="worker")
        model.build((None, 4))
        model.compile(
            "sgd", keras.losses.SparseCategoricalCrossentropy(True), steps_per_execution=4
        )
        watching = mock.patch.object(
            TrainingSession, "sync", autospec=True, side_effect=TrainingSession.sync
        )
        with watching as spy, logged() as said:
            model.fit(X.reshape(-1, 4), Y.ravel(), 6, 1, 0, [sync])
        return spy.call_count, weights_of(model).tolist(), " ".join(said)

    first, second = cluster.run(fit, timeout=120)
    assert first[:2] == second[:2]
    assert first[0] == 3  # of 16 batches, the first four built the model
    assert ["dropped the update" in each[2] for each in (first, second)] == [False, True]
