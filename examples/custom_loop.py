"""Averages gradients in a custom loop, and survives crashes: tfcluster run configs/custom_loop.yaml

Kill any task while it trains. The cluster restarts, and goes on from the last checkpoint.
"""

import digits_data
import keras
import numpy as np
import tensorflow as tf

import tfcluster

EPOCHS = 20
STEPS_PER_EPOCH = 25
BATCH = 64

task = tfcluster.current_task()
(train_x, train_y), (held_out_x, held_out_y) = digits_data.load()
model = keras.Sequential(
    [keras.Input([64]), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
)
optimizer = keras.optimizers.Adam()
optimizer.build(model.trainable_variables)

# After a restart both of these come from the checkpoint.
shared = task.share(model.variables)
epochs_done = task.variable("epochs done", 0)


@tf.function
def step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))
    optimizer.apply(shared.mean(tape.gradient(loss, model.trainable_variables)))


dice = np.random.default_rng(task.rank)
for epoch in range(epochs_done.read(), EPOCHS):
    optimizer.learning_rate = 0.01 * (1 - epoch / EPOCHS)
    for batch in dice.integers(len(train_x), size=(STEPS_PER_EPOCH, BATCH)):
        step(train_x[batch], train_y[batch])
    shared.sync()  # mean() moves only gradients, and a checkpoint needs the weights on the ps
    if task.is_chief:
        epochs_done.assign(epoch + 1)
        print(f"epoch {epoch + 1} done")

shared.leave(wait=True)
if task.is_chief:
    digits_data.report(model(held_out_x), held_out_y)
