"""Trains a digit classifier under ParameterServerStrategy: tfcluster run configs/digits.yaml

Only the chief runs this script. The workers and the ps are plain TensorFlow servers.
"""

import digits_data
import keras
import tensorflow as tf

EPOCHS = 5
STEPS_PER_EPOCH = 100
BATCH = 128


def train(resolver):
    (train_x, train_y), (held_out_x, held_out_y) = digits_data.load()
    keras.utils.set_random_seed(0)
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)

    with strategy.scope():
        model = keras.Sequential(
            [keras.Input([64]), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
        )
        rate = keras.optimizers.schedules.CosineDecay(0.01, EPOCHS * STEPS_PER_EPOCH)
        optimizer = keras.optimizers.Adam(rate)
        optimizer.build(model.trainable_variables)

    def dataset():
        examples = tf.data.Dataset.from_tensor_slices((train_x, train_y))
        return examples.shuffle(len(train_x)).repeat().batch(BATCH)

    def step(x, y):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))
            loss = tf.reduce_mean(losses)
        optimizer.apply(tape.gradient(loss, model.trainable_variables))
        return loss

    # Keras 3's `fit` does not work under this strategy, so the loop is written out.
    @tf.function
    def worker_step(batches):
        return strategy.run(step, args=next(batches))

    batches = iter(coordinator.create_per_worker_dataset(dataset))
    for epoch in range(1, EPOCHS + 1):
        for _ in range(STEPS_PER_EPOCH):
            loss = coordinator.schedule(worker_step, args=(batches,))
        coordinator.join()
        print(f"epoch {epoch}: loss {loss.fetch():.3f}", flush=True)

    digits_data.report(model(held_out_x), held_out_y)


if __name__ == "__main__":
    train(tf.distribute.cluster_resolver.TFConfigClusterResolver())
