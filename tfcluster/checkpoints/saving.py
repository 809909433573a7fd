"""Writes a snapshot of the shared variables."""

import threading
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from tfcluster.checkpoints.folder import writing
from tfcluster.errors import CheckpointError
from tfcluster.sync import SharedState
from tfcluster.sync.garbled import legibly
from tfcluster.sync.snapshot import Snapshot

_FILE_BYTES = 256 << 20  # and so the memory that saving takes, unless one variable is larger

_one_at_a_time = threading.Lock()  # a task's snapshots share their names on the servers


def save(state: SharedState, folder: Path, keep: int | None) -> Path:
    """Returns the checkpoint's prefix."""
    try:
        # The folder comes first, so that a higher number is never an older snapshot.
        with (
            _one_at_a_time,
            writing(folder, keep, state.timeout, state.peers.clock) as (draft, final),
            state.snapshot() as snapshot,
        ):
            legibly(_write, snapshot, str(draft))
    except (OSError, tf.errors.OpError) as error:
        reason = getattr(error, "strerror", None) or _gist(error)
        raise CheckpointError(
            f"{state.task} could not save to {folder}: {reason}. The checkpoints that were there "
            "are unharmed. Check the folder's permissions and free space."
        ) from None
    return final


def _write(snapshot: Snapshot, prefix: str) -> None:
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        parts: list[str] = []
        for names in _batches(snapshot):
            parts.append(f"{prefix}-part{len(parts)}")
            feeds = [tf.compat.v1.placeholder(snapshot.layouts[name].dtype) for name in names]
            # The op takes no empty list, and a variable of TensorFlow's could not have this name.
            keys, tensors = (names, feeds) if names else (["tfcluster/empty"], [tf.constant(0)])
            save_op = tf.raw_ops.SaveV2(
                prefix=parts[-1],
                tensor_names=keys,
                shape_and_slices=[""] * len(keys),
                tensors=tensors,
            )
            session.run(save_op, dict(zip(feeds, map(snapshot.read, names), strict=True)))
        session.run(
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False
            )
        )


def _batches(snapshot: Snapshot) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for name, layout in snapshot.layouts.items():
        if batch and size + layout.nbytes > _FILE_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(name)
        size += layout.nbytes
    yield batch


def _gist(error: Exception) -> str:
    """TensorFlow puts the stack of the op before the reason."""
    lines = [
        line for line in str(getattr(error, "message", error)).splitlines() if line[:1].strip()
    ]
    chatter = ("Graph execution error", "Detected at", "Node:", "Original stack")
    gist = next((line for line in lines if not line.startswith(chatter)), repr(error))
    # A file's error is "PATH; reason", where a long path would crowd the reason out.
    return (gist.rpartition("; ")[2] if gist.startswith("/") else gist)[:300]
