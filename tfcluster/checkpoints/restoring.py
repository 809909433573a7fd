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


def restore(state: SharedState, prefix: Path) -> None:
    """Reads everything once before it changes anything, since only reading checks a checksum."""

    def work(_: object) -> None:
        with _plain_name(prefix) as name:
            _restore(state, prefix, name)

    state.perform(VARIABLES, work)


@contextmanager
def _plain_name(prefix: Path) -> Iterator[str]:
    """TensorFlow takes a prefix for a pattern, so that it cannot find a folder like lr[0.1]."""
    if not set(str(prefix)) & set("*?[]\\"):
        yield str(prefix)
        return
    with TemporaryDirectory() as scratch:
        Path(scratch, "link").symlink_to(prefix.parent.absolute())
        yield str(Path(scratch, "link", prefix.name))


def _restore(state: SharedState, prefix: Path, plain_name: str) -> None:
    try:
        reader = tf.train.load_checkpoint(plain_name)
        names = sorted(n for n in reader.get_variable_to_shape_map() if not n.startswith(INTERNAL))
        kinds, sizes = {}, {}
        for name in names:
            state.raise_if_abandoned()
            kinds[name], sizes[name] = _describe(np.asarray(reader.get_tensor(name)))
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        reason = str(getattr(error, "message", error)).strip().partition("\n")[0]
        raise damaged(prefix.parent, reason[:300].rstrip(".")) from None
    existing = state.variables()
    for name, layout in existing.items():
        if name in kinds and kinds[name] != _kind(layout):
            raise CheckpointError(
                f'Variable "{name}" is {_kind(layout)}, but {kinds[name]} in the checkpoint '
                f"{prefix.parent}. Nothing was loaded. Restore it on a cluster that has no such "
                "variable, or choose another checkpoint."
            )
    for batch in batches(sizes):
        state.assign_all({name: np.asarray(reader.get_tensor(name)) for name in batch}, existing)


def _describe(value: Any) -> tuple[str, int]:
    return _kind(value), value.nbytes


def _kind(value: Any) -> str:
    return f"{value.dtype} {value.shape}"
