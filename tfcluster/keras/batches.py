"""Gives every worker the same global batch, or its place among the workers' own batches."""

import types
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfcluster.keras import notices, tensors
from tfcluster.training.data_parallel import NO_BATCH, DataParallel, Place, Proposal


class Batches:
    """`data` is what the user gave as `x`, and `others` the targets and weights that go with it."""

    ADVICE = (
        "Give every worker the whole data, and seed what is random in it, as with "
        "keras.utils.set_random_seed(0). Where each can read only a part, pass a function "
        "(index, count) that returns a worker's own tf.data.Dataset."
    )

    def __init__(self, workers: DataParallel, data: Any, *others: Any) -> None:
        self._workers = workers
        self.is_own = callable(data)
        self.is_generator = isinstance(data, types.GeneratorType)
        self.data = data
        """What to give to Keras."""
        self.arrays_digest = _digest_of_arrays([data, *others])
        if self.is_own:
            # With a known length, Keras would end the epoch on one worker before another.
            self.data = own_dataset(data, workers.group.rank, workers.group.size)
            self.data = self.data.filter(lambda *_: True)
        self.last_digest = 0
        self._last: Any = None
        self._follows_source = False

    def read(self, iterator: Iterator[Any]) -> tuple[Any, Proposal]:
        """This worker's next batch, which is None at the end, and what to propose for it."""
        if self._follows_source and not self._workers.is_source:
            return None, Proposal()
        if (batch := next(iterator, None)) is None:
            return None, Proposal()
        if any(isinstance(leaf, tf.experimental.Optional) for leaf in tf.nest.flatten(batch)):
            batch = tf.nest.map_structure(_without_optional, batch)
        counts = {int(tensors.count_rows(leaf)) for leaf in tensors.with_rows(batch)}
        if len(counts) != 1 and not (self.is_own and counts):
            raise ValueError(
                f"{self._workers.label} splits a batch by its first axis, but the tensors of one "
                f"have {sorted(counts)} rows. Pass a function (index, count) that returns each "
                "worker's own batches."
            )
        self._last, self.last_digest = batch, tensors.digest(tensors.components(batch))
        return batch, Proposal(min(counts), self.last_digest)

    def settle(self, batch: Any, proposals: Sequence[Proposal]) -> tuple[Any, Place] | None:
        """The batch to compute on and this worker's place in the step, or None at the end."""
        group = self._workers.group
        if self.is_own:
            if all(each.rows == NO_BATCH for each in proposals):
                return None
            place = Place.of_own_batch(proposals, group.rank)
            return batch if place.rows else self._padding(), place
        source = proposals[0]
        for task, each in zip(group.members, proposals, strict=True):
            if each[:2] != source[:2] and not self._follows_source:
                self._follow_source(task, NO_BATCH in (each.rows, source.rows))
        if source.rows == NO_BATCH:
            return None
        if self._follows_source:
            arrays = self._workers.broadcast_arrays(tensors.to_arrays(batch))
            batch = batch if self._workers.is_source else tensors.from_arrays(arrays, self._last)
        return batch, Place.of_even_split(source.rows, group.rank, group.size)

    def _follow_source(self, task: str, has_ended: bool) -> None:
        source = self._workers.group.members[0]
        if has_ended:
            raise ValueError(
                f"{self._workers.label}: the data of {task} and {source} differ in length. "
                f"{self.ADVICE}"
            )
        self._follows_source = True
        if self.arrays_digest is None:  # or else they were compared, and only their order differs
            notices.say(
                self._workers,
                f"{task} has read another batch than {source}, so from here on all use the data of "
                f"{source} alone, which sends it. That is right if they only shuffle or augment "
                f"differently, and leaves rows out if they hold different ones. {self.ADVICE}",
            )

    def _padding(self) -> Any:
        if self._last is None:
            group = self._workers.group
            raise ValueError(
                f"The function for the data gave {group.members[group.rank]} no batch at all. "
                "Give every worker at least one."
            )
        return tensors.slice_rows(self._last, 0, 1)


def own_dataset(function: Any, index: int, count: int) -> Any:
    if not isinstance(dataset := function(index, count), tf.data.Dataset):
        raise TypeError(
            f"A function for the data must return a tf.data.Dataset, not {type(dataset).__name__}."
        )
    return dataset


def _without_optional(leaf: Any) -> Any:
    """Keras passes an input that is None as an empty Optional."""
    return None if isinstance(leaf, tf.experimental.Optional) else leaf


def _digest_of_arrays(data: Any) -> int | None:
    """None for data that can only be compared batch by batch."""
    value = 0
    for leaf in keras.tree.flatten(data):
        if leaf is None:
            continue
        if not hasattr(leaf, "__array__") or isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor)):
            return None
        value = tensors.array_digest(leaf, value)
    return value
