"""Averages the gradients of one round on the ps."""

import hashlib
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import tensorflow as tf

from tfcluster.sync.values.arrays import Array
from tfcluster.training.group import Rounds, Site
from tfcluster.training.packing import common_dtype, flat_view, spans, unpack

Signature = list[str]


class Gradients:
    def __init__(self, site: Site, name: str) -> None:
        self._site, self._name = site, name
        self._sums: dict[str, tuple[Any, Array]] = {}

    def mean(self, tensors: Sequence[Any], rounds: Rounds, givers: list[str]) -> list[Any]:
        dtype, places = common_dtype(tensors), spans(tensor.shape for tensor in tensors)
        total, flat = self._sum_for(places[-1].stop if places else 0, dtype)
        for tensor, span in zip(tensors, places, strict=True):
            np.multiply(flat_view(tensor, dtype), 1 / len(givers), out=flat[span])
        # The first one's assignment clears the last round's sum, which all have read by now.
        if self._site.task == givers[0]:
            total.assign(flat)
        rounds.wait()
        if self._site.task != givers[0]:
            total.assign_add(flat)
        rounds.wait()
        return list(unpack(total.read(), tensors))

    def _sum_for(self, size: int, dtype: np.dtype[Any]) -> tuple[Any, Array]:
        key = f"{self._name}/{dtype.name}x{size}"
        if key not in self._sums:
            variable = self._site.variable(key, shape=size, dtype=dtype)
            self._sums[key] = variable, np.empty(size, dtype)
        return self._sums[key]


def signature(gradients: Sequence[Any]) -> Signature:
    return ["None" if g is None else f"{g.dtype.name} {g.shape}" for g in gradients]


def digest(kinds: Signature) -> str:
    """Stands for the signature in a round, which then stays small however many there are."""
    return hashlib.blake2b("\n".join(kinds).encode(), digest_size=8).hexdigest()


def mismatch(signatures: dict[str, Signature]) -> ValueError:
    (first, expected), *others = signatures.items()
    task, number, ours, theirs = next(
        (task, number, ours, theirs)
        for task, kinds in others
        for number, (ours, theirs) in enumerate(zip_longest(kinds, expected, fillvalue="missing"))
        if ours != theirs
    )
    return ValueError(
        f"Gradient {number} is {ours} on {task}, but {theirs} on {first}. "
        "Every worker must pass the gradients of the same variables."
    )


def dense(gradient: Any) -> Any:
    return None if gradient is None else tf.convert_to_tensor(gradient)
