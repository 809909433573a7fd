"""Trains under MultiWorkerMirroredStrategy: tfcluster run configs/multi_worker.yaml

Every worker runs this script on its own share of the data, and each step sums their gradients.
"""

import digits_data
import keras
import tensorflow as tf

EPOCHS = 5
STEPS_PER_EPOCH = 100
GLOBAL_BATCH = 128


def main():
    # The strategy has to exist before any op runs.
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    (train_x, train_y), (held_out_x, held_out_y) = digits_data.load()
    keras.utils.set_random_seed(0)

    with strategy.scope():
        model = keras.Sequential(
            [keras.Input([64]), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
        )
        rate = keras.optimizers.schedules.CosineDecay(0.01, EPOCHS * STEPS_PER_EPOCH)
        optimizer = keras.optimizers.Adam(rate)
        optimizer.build(model.trainable_variables)

    def dataset(context):
        examples = tf.data.Dataset.from_tensor_slices((train_x, train_y))
        share = examples.shard(context.num_input_pipelines, context.input_pipeline_id)
        batch = context.get_per_replica_batch_size(GLOBAL_BATCH)
        return share.shuffle(len(train_x)).repeat().batch(batch)

    def step(x, y):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))
            loss = tf.nn.compute_average_loss(losses, global_batch_size=GLOBAL_BATCH)
        optimizer.apply(tape.gradient(loss, model.trainable_variables))
        return loss

    # Keras 3's `fit` does not work under this strategy, so the loop is written out.
    @tf.function
    def joint_step(batches):
        return strategy.reduce("SUM", strategy.run(step, args=next(batches)), axis=None)

    reports = strategy.extended.should_checkpoint  # True on the chief, or else on worker 0.
    batches = iter(strategy.distribute_datasets_from_function(dataset))
    for epoch in range(1, EPOCHS + 1):
        for _ in range(STEPS_PER_EPOCH):
            loss = joint_step(batches)
        if reports:
            print(f"epoch {epoch}: loss {loss:.3f}", flush=True)

    if reports:
        digits_data.report(model(held_out_x), held_out_y)


if __name__ == "__main__":
    main()
