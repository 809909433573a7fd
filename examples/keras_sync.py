"""Local SGD with one callback: tfcluster run configs/keras_sync.yaml

configs/keras_async.yaml runs the same script with workers that never wait for each other.
"""

import sys

import digits_data
import keras

import tfcluster

EPOCHS = 20
BATCH = 32

task = tfcluster.current_task()
(x, y), (held_out_x, held_out_y) = digits_data.load()
x, y = x[task.rank :: task.world_size], y[task.rank :: task.world_size]

model = keras.Sequential(
    [keras.Input([64]), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
)
model.compile(
    keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, EPOCHS * len(x) // BATCH)),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
)
model.fit(x, y, BATCH, EPOCHS, verbose=0, callbacks=[tfcluster.keras.Sync(mode=sys.argv[1])])

if task.is_chief:  # every worker has the same weights now
    digits_data.report(model(held_out_x), held_out_y)
