"""Distributed `fit` for Keras 3, with one callback."""

from collections import Counter
from typing import TYPE_CHECKING, Any, Literal

import keras

from tfcluster.task.current import current_task
from tfcluster.training.settings import check_count, check_mode

if TYPE_CHECKING:
    from tfcluster.task.handle import Group
    from tfcluster.training.replica import Replica

_fits: Counter[str] = Counter()


class Sync(keras.callbacks.Callback):  # type: ignore[misc]
    """Shares the model's weights among the workers, after each `every` batches.

    Every worker leaves `fit` with the same weights. Put this callback last, so that no other one
    changes them afterwards. The other arguments are those of `task.share`.
    """

    def __init__(
        self,
        mode: Literal["sync", "async"] = "sync",
        every: int = 1,
        *,
        staleness: int | None = None,
        name: str = "model",
        among: "Group" = None,
    ) -> None:
        super().__init__()
        check_mode(mode, staleness)
        check_count("every", every, least=1)
        self._mode, self._every, self._staleness = mode, every, staleness
        self._name, self._among = name, among
        self._replica: Replica | None = None
        self._batches = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._replica, self._batches = None, 0
        _fits[self._name] += 1
        if self.model.built:
            self._share()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._replica is None:  # this batch has built the model
            self._share()
            return
        self._batches += 1
        if self._batches % self._every == 0:
            self._replica.sync()

    def on_train_end(self, logs: Any = None) -> None:
        (self._replica or self._share()).leave(wait=True)

    def _share(self) -> "Replica":
        # A later fit may have another model, or weights that were set in between.
        fits = _fits[self._name]
        self._replica = current_task().share(
            self.model.weights,
            self._name if fits == 1 else f"{self._name}/{fits}",
            self._mode,
            staleness=self._staleness,
            among=self._among,
        )
        return self._replica
