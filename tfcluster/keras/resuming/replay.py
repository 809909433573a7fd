"""Takes Keras's loop to a saved place in the data, without computing.

No iterator can be saved, and where one stands may depend on every epoch before. So the loop runs
again from its first epoch. Batches are read only where that matters: in the saved epoch, and from
data that carries on from one epoch into the next.
"""

from collections.abc import Iterator
from typing import Any

from tfcluster.keras.resuming.snapshot import Position
from tfcluster.keras.runner import Runner


class Replay:
    def __init__(self, goal: Position, has_steps_per_epoch: bool) -> None:
        self._goal, self._has_steps_per_epoch = goal, has_steps_per_epoch

    def execute(self, runner: Runner, iterator: Iterator[Any], now: Position) -> Any:
        goal, is_training = self._goal, runner.kind == "train"
        is_saved_epoch = now.epoch == goal.epoch and not goal.has_ended_epoch
        calls = now.calls.get(runner.kind, 0)
        now.calls[runner.kind] = calls + 1
        if runner.batches.is_generator or (
            is_training and (is_saved_epoch or self._has_steps_per_epoch)
        ):
            runner.skip(iterator)
        elif calls == goal.lengths.get(runner.kind):
            raise StopIteration  # from which Keras learns the length
        elif is_training and not runner.is_prepared:
            runner.skip(iterator)
        return goal.logs if is_training else {}

    def logs_of(self, epoch: int) -> dict[str, Any]:
        index = epoch - (self._goal.first_epoch or 0)
        return self._goal.history[index] if index < len(self._goal.history) else {}

    def has_reached(self, now: Position) -> bool:
        goal = self._goal
        if now.epoch < goal.epoch:
            return False
        return now.has_ended_epoch or (not goal.has_ended_epoch and now.batch >= goal.batch)
