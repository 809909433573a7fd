import numpy as np
import pytest

DICE = np.random.default_rng(0)
X, Y = DICE.normal(size=(12, 8, 4)).astype("float32"), DICE.integers(3, size=(12, 8))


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
def test_mean_with_adam_matches_one_process_on_the_joined_batch(tf_cluster, in_graph):
    def train(task, together):
        import keras
        import tensorflow as tf

        model, optimizer = model_of(0), keras.optimizers.Adam(0.05)
        optimizer.build(model.trainable_variables)
        shared = together and task.share(model.variables)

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

    (alone,) = tf_cluster.run(train, False, on="worker:0")
    for weights in tf_cluster.run(train, True, timeout=120):
        np.testing.assert_allclose(weights, alone, atol=1e-4)


def test_the_callback_with_sgd_matches_one_process_on_the_joined_batch(tf_cluster):
    def fit(task, together):
        import tfcluster

        model, share = model_of(0), slice(task.index, None, 2) if together else slice(None)
        x, y = X[:, share], Y[:, share]
        callbacks = [tfcluster.keras.Sync()] if together else []
        model.fit(x.reshape(-1, 4), y.ravel(), x.shape[1], 2, 0, callbacks, shuffle=False)
        return weights_of(model)

    (alone,) = tf_cluster.run(fit, False, on="worker:0")
    for weights in tf_cluster.run(fit, True, timeout=120):
        np.testing.assert_allclose(weights, alone, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{"every": 3}, {"mode": "async"}, {"mode": "async", "staleness": 1}], ids=str
)
@pytest.mark.tfcluster(ps=2, worker=3)
def test_all_end_with_the_same_weights_whoever_stops_early(tf_cluster, options):
    def fit(task):
        import keras

        import tfcluster

        middle = keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)
        model, found = model_of(task.index, *middle, built=task.index > 0), []
        stop = keras.callbacks.EarlyStopping("loss", min_delta=99, restore_best_weights=True)
        callbacks = [stop] * (task.index == 2) + [tfcluster.keras.Sync(**options)]
        x, y = X[: 4 + 3 * task.index].reshape(-1, 4), Y[: 4 + 3 * task.index].ravel()
        for _ in range(2):
            epochs = model.fit(x, y, 8, 4, 0, callbacks).epoch
            found.append(weights_of(model))
        seed = middle[1].seed_generator.state.numpy()[0]
        return np.array(found), len(epochs), seed

    weights, epochs, seeds = zip(*tf_cluster.run(fit, timeout=200), strict=True)
    assert epochs[:2] == (4, 4)
    assert epochs[2] < 4
    assert np.isfinite(weights).all()
    assert not np.array_equal(*weights[0])
    assert all(np.array_equal(each, weights[0]) for each in weights)
    assert len(set(seeds)) == 3
