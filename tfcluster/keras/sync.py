"""Distributed `fit` for Keras 3, with one callback."""

from typing import TYPE_CHECKING, Any, Literal

import keras

from tfcluster.task.current import current_task
from tfcluster.training.settings import check_count, check_mode

if TYPE_CHECKING:
    from tfcluster.task.handle import Among
    from tfcluster.training.replica import Replica

_fitted: set[str] = set()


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
        among: "Among" = None,
    ) -> None:
        super().__init__()
        check_mode(mode, staleness)
        check_count("every", every, least=1)
        self._mode, self._every, self._staleness = mode, every, staleness
        self._name, self._among = name, among
        self._replica: Replica | None = None
        self._shared_count = 0
        self._last_batch = -1
        self._unshared = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._replica, self._unshared = None, 0
        if _is_built(self.model):
            self._share()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._last_batch = -1

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # With steps_per_execution, one call stands for several batches.
        batches, self._last_batch = batch - self._last_batch, batch
        if self._replica is None:  # this batch has built the model
            self._share()
            return
        if batch + 1 == batches and len(late := self.model.weights) != self._shared_count:
            raise ValueError(
                f'The model got more weights after fit began, such as "{late[-1].path}", and they '
                "are not shared. Call the model on one batch before fit."
            )
        self._unshared += batches
        if self._unshared >= self._every:
            self._unshared = 0
            self._replica.sync()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # Pushes the rest now. Any change after the last epoch is then known not to be training, but
        # another callback's best weights or average.
        if self._replica and self._unshared and self._mode == "async":
            self._unshared = 0
            self._replica.sync()

    def on_train_end(self, logs: Any = None) -> None:
        (self._replica or self._share()).leave(wait=True, averaged=True)
        _fitted.add(self._name)

    def _share(self) -> "Replica":
        self._shared_count = len(self.model.weights)
        self._replica = current_task().share(
            self.model.weights,
            self._name,
            self._mode,
            staleness=self._staleness,
            among=self._among,
            # A process's first fit may be resuming. A later one may have a fresh model.
            overwrite=self._name in _fitted,
        )
        return self._replica


def _is_built(layer: Any) -> bool:
    return bool(layer.built) and all(map(_is_built, getattr(layer, "layers", ())))
