"""Loads a checkpoint into the shared variables, on any number of ps tasks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tensorflow as tf

from tfcluster.checkpoints.batching import batches
from tfcluster.checkpoints.folder import damaged
from tfcluster.errors import CheckpointError
from tfcluster.names import INTERNAL
from tfcluster.sync import SharedState
from tfcluster.sync.operations.operation import VARIABLES
from tfcluster.sync.values.arrays import Array


def restore(state: SharedState, prefix: Path) -> None:
    """Reads everything once before it changes anything, since only reading checks a checksum."""

    def work(_: object) -> None:
        with reading(prefix) as reader:
            _restore(state, prefix, reader)

    state.perform(VARIABLES, work)


class CheckpointReader:
    """Raises CheckpointError for what is damaged."""

    def __init__(self, prefix: Path, plain_name: str) -> None:
        self._prefix = prefix
        with self._explaining():
            self._reader = tf.train.load_checkpoint(plain_name)
            listed = self._reader.get_variable_to_shape_map()
        self.names = sorted(name for name in listed if not name.startswith(INTERNAL))

    def read(self, name: str) -> Array:
        with self._explaining():
            return np.asarray(self._reader.get_tensor(name))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
            reason = str(getattr(error, "message", error)).strip().partition("\n")[0]
            raise damaged(self._prefix.parent, reason[:300].rstrip(".")) from None


@contextmanager
def reading(prefix: Path) -> Iterator[CheckpointReader]:
    """TensorFlow takes a prefix for a pattern, so that it cannot find a folder like lr[0.1]."""
    if not set(str(prefix)) & set("*?[]\\"):
        yield CheckpointReader(prefix, str(prefix))
        return
    with TemporaryDirectory() as scratch:
        Path(scratch, "link").symlink_to(prefix.parent.absolute())
        yield CheckpointReader(prefix, str(Path(scratch, "link", prefix.name)))


def _restore(state: SharedState, prefix: Path, reader: CheckpointReader) -> None:
    kinds, sizes = {}, {}
    for name in reader.names:
        state.raise_if_abandoned()
        kinds[name], sizes[name] = _describe(reader.read(name))
    existing = state.variables()
    for name, layout in existing.items():
        if name in kinds and kinds[name] != _kind(layout):
            raise CheckpointError(
                f'Variable "{name}" is {_kind(layout)}, but {kinds[name]} in the checkpoint '
                f"{prefix.parent}. Nothing was loaded. Restore it on a cluster that has no such "
                "variable, or choose another checkpoint."
            )
    for batch in batches(sizes):
        state.assign_all({name: reader.read(name) for name in batch}, existing)


def _describe(value: Any) -> tuple[str, int]:
    return _kind(value), value.nbytes


def _kind(value: Any) -> str:
    return f"{value.dtype} {value.shape}"
