"""Keras `fit` on any number of workers: tfcluster run configs/keras_fit.yaml

`python keras_fit.py` trains the same model in one process.
"""

import digits_data
import keras

import tfcluster

keras.utils.set_random_seed(0)
(x, y), held_out = digits_data.load()
model = keras.Sequential(
    [
        keras.Input([64]),
        keras.layers.Dense(128, "relu"),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(10),
    ]
)
model.compile(
    keras.optimizers.Adam(0.01),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
stop = keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True)
tfcluster.keras.fit(
    model, x, y, batch_size=96, epochs=30, validation_split=0.1, callbacks=[stop], verbose=2
)

logits = tfcluster.keras.predict(model, held_out[0], verbose=0)
if tfcluster.current_task(standalone=True).is_chief:
    digits_data.report(logits, held_out[1])
