"""Loads a checkpoint into the shared variables, on any number of ps tasks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tensorflow as tf

from tfcluster.checkpoints.folder import damaged
from tfcluster.errors import CheckpointError
from tfcluster.names import INTERNAL
from tfcluster.sync import SharedState


def restore(state: SharedState, prefix: Path) -> None:
    """Reads everything once before it changes anything, since only reading checks a checksum."""
    with _plain_name(prefix) as name:
        _restore(state, prefix, name)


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
        kinds = {name: _kind(np.asarray(reader.get_tensor(name))) for name in names}
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        reason = str(getattr(error, "message", error)).strip().partition("\n")[0]
        raise damaged(prefix.parent, reason[:300].rstrip(".")) from None
    for name, layout in state.variables().items():
        if name in kinds and kinds[name] != _kind(layout):
            raise CheckpointError(
                f'Variable "{name}" is {_kind(layout)}, but {kinds[name]} in the checkpoint '
                f"{prefix.parent}. Nothing was loaded. Restore it on a cluster that has no such "
                "variable, or choose another checkpoint."
            )
    for name in names:
        _set(state, name, np.asarray(reader.get_tensor(name)))


def _set(state: SharedState, name: str, value: Any) -> None:
    created = []

    def initial() -> Any:
        created.append(True)  # and nobody ever sees it with another value
        return value

    variable = state.variable(name, initial, shape=value.shape, dtype=value.dtype)
    if not created:
        variable.assign(value)


def _kind(value: Any) -> str:
    return f"{value.dtype} {value.shape}"
