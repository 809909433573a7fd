"""`tfcluster init`."""

import contextlib
import os
import shlex
from pathlib import Path

import click

from tfcluster.errors import LaunchError, SpecError

_SPEC = """\
# Run it with `tfcluster run cluster.yaml`. `tfcluster check cluster.yaml` shows every setting.
jobs:
  worker:
    replicas: 2
    command: python train.py
    preload: true             # TensorFlow is imported once, not once per task
    # gpus: 1                 # a GPU of its own for each worker

# To go on from the last checkpoint after a crash:
# restarts: 2
# checkpoint: {dir: checkpoints, every: 60s}
"""

_SCRIPT = '''\
"""Run this with `tfcluster run cluster.yaml`, or in one process with `python train.py`."""

import keras
import numpy as np

import tfcluster

keras.utils.set_random_seed(0)

# Put your own data here. These are random points, labelled by whether they lie in a circle.
points = np.random.default_rng(0).uniform(-1, 1, (5000, 2)).astype("float32")
labels = (np.linalg.norm(points, axis=1) < 0.8).astype("int32")
x, y, held_out = points[1000:], labels[1000:], (points[:1000], labels[:1000])

model = keras.Sequential([keras.Input([2]), keras.layers.Dense(32, "relu"), keras.layers.Dense(2)])
model.compile(
    keras.optimizers.Adam(0.02),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)

# As model.fit, with the whole data. The workers split each batch between them.
tfcluster.keras.fit(model, x, y, batch_size=128, epochs=5, verbose=2)

_, accuracy = tfcluster.keras.evaluate(model, *held_out, verbose=0)
if tfcluster.current_task(standalone=True).is_chief:  # every worker has the same model
    print(f"held-out accuracy: {accuracy:.3f}")
'''


@click.command()
@click.argument("folder", default=".", type=click.Path(file_okay=False, path_type=Path))
def init(folder: Path) -> None:
    """Write a starter cluster.yaml and train.py. Overwrites nothing."""
    spec, script = folder / "cluster.yaml", folder / "train.py"
    if taken := [str(path) for path in (spec, script) if os.path.lexists(path)]:
        raise SpecError(
            f"Nothing was written, so as not to overwrite {' and '.join(taken)}. "
            "Name a new folder, as in: tfcluster init starter"
        )
    try:
        _write_all({spec: _SPEC, script: _SCRIPT}, folder)
    except OSError as error:
        raise LaunchError(
            f"Could not write to {folder.absolute()}: {error.strerror}. Name another folder."
        ) from None
    click.echo(f"Wrote {spec} and {script}. Run them with:")
    click.echo(f"  tfcluster run {shlex.quote(str(spec))}")


def _write_all(files: dict[Path, str], folder: Path) -> None:
    """Writes all files or none, since `init` would refuse to overwrite a file that is left."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as undo:
        for path, text in files.items():
            with path.open("x", encoding="utf-8") as file:
                undo.callback(path.unlink)
                file.write(text)
        undo.pop_all()


COMMANDS = [init]
