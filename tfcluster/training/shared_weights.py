"""A model's weights on the ps, and what one worker has changed since it last pulled them."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfcluster.errors import TFClusterError
from tfcluster.sync.values.arrays import Array
from tfcluster.training.context import TrainingContext
from tfcluster.training.packing import Packing


class SharedWeights:
    def __init__(self, context: TrainingContext, variables: Iterable[Any]) -> None:
        self._context, self.packing = context, Packing(variables)
        self._base: Array | None = None

    def open(self) -> None:
        """The first member to come here supplies them, unless they exist. It does not pull."""
        context, packing = self._context, self.packing
        # This is in checkpoints, and so has no names, which Keras numbers anew in each run.
        kinds = first_given(
            context, f"{context.name}/layout", [kind for _, kind in packing.describe()]
        )
        saved = [[f"number {number}", kind] for number, kind in enumerate(kinds)]
        problem, key = next(packing.differences(saved), None), context.internal("model")
        if context.is_member and (not problem or context.has_variable(key)):
            first, named = first_given(context, key, [context.task, packing.describe()])
            if problem and [kind for _, kind in named] == kinds:
                raise context.mismatch(f"that on {first}", next(packing.differences(named)))
        if problem:
            raise context.mismatch("the weights on the ps or in the checkpoint", problem)
        self.variable = context.variable(context.name, packing.pack if context.is_member else None)

    def pull(self) -> None:
        self._base = None  # first, so that its shared memory can take the new value
        self.load(self.variable.read())

    def load(self, weights: Array) -> None:
        self.packing.load(weights)
        self._base = weights

    def has_changed(self) -> bool:
        return not np.array_equal(self.packing.pack(), self._held_base())

    def take_change(self, weights: float, statistics: float) -> Array:
        """What has changed since the last load, times the factor for each kind of variable.

        The loaded weights are overwritten with it, so it can be taken only once for each load.
        """
        base, self._base = self._held_base(), None
        return self.packing.change_since(base, weights, statistics)

    def forget(self) -> None:
        self._base = None

    def _held_base(self) -> Array:
        if self._base is None:
            raise TFClusterError(
                f'The last sync() of "{self._context.name}" on {self._context.task} did not '
                "finish, so its changes may have been pushed already. Call pull() before going on."
            )
        return self._base


def first_given(context: TrainingContext, name: str, ours: object) -> Any:
    """Stores `ours` as JSON unless the name is taken, and returns what it then holds."""

    def text() -> Array:
        return np.frombuffer(json.dumps(ours).encode(), np.uint8)

    return json.loads(context.variable(name, text if context.is_member else None).read().tobytes())
