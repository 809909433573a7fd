"""One worker's copy of a shared model. TensorFlow is imported when one is made."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tfcluster.errors import TFClusterError
from tfcluster.names import list_tasks
from tfcluster.tracing import spans
from tfcluster.training.context import TrainingContext
from tfcluster.training.round_counters import RoundCounters
from tfcluster.training.settings import check_mode

if TYPE_CHECKING:
    from tfcluster.training.async_sgd import AsyncSGD
    from tfcluster.training.local_sgd import LocalSGD
    from tfcluster.training.shared_weights import SharedWeights


class Replica:
    """What `task.share` returns. Use it from one thread."""

    def __init__(
        self,
        context: TrainingContext,
        variables: Iterable[Any],
        mode: str,
        staleness: int | None,
        overwrite: bool,
    ) -> None:
        from tfcluster.training.shared_weights import SharedWeights

        check_mode(mode, staleness)
        self.name, self.mode, self.staleness = context.name, mode, staleness
        self._context, self._weights = context, SharedWeights(context, variables)
        self._algorithm: LocalSGD | AsyncSGD | None = None
        self._weights.open()
        if context.is_member:
            self._counters = RoundCounters(context)
            self._session = self._counters.session
            self._algorithm = choose_algorithm(
                context, self._weights, self._counters, mode, staleness
            )
            if overwrite:
                barrier = context.barrier(f"{self.name} round", context.members)
                barrier.wait()  # everyone has pulled the last of the old weights
                if context.task == context.members[0]:
                    self._weights.variable.assign(self._weights.packing.pack())
                barrier.wait()
        self.pull()

    def __repr__(self) -> str:
        return f'<Replica of "{self.name}", {self.mode}, among {list_tasks(self._context.members)}>'

    def pull(self) -> None:
        """Sets the variables to the shared weights. Changes that were not pushed are dropped."""
        self._weights.pull()

    def sync(self) -> None:
        """Pushes what has changed here since the last pull, then pulls.

        In sync mode it waits for the others and averages, and raises BarrierBroken if one dies.
        """
        algorithm = self._as_member("sync")
        with spans.span("sync", self.name):
            algorithm.sync()

    def mean(self, gradients: Sequence[Any]) -> list[Any]:
        """Returns the mean of every worker's gradients. It also works inside a tf.function."""
        import tensorflow as tf

        from tfcluster.training.local_sgd import LocalSGD

        if not isinstance(algorithm := self._as_member("mean"), LocalSGD):
            raise ValueError('mean() waits for every worker, so it needs mode="sync".')
        tensors = [None if each is None else tf.convert_to_tensor(each) for each in gradients]
        given = [tensor for tensor in tensors if tensor is not None]

        def exchange(*values: Any) -> list[Any]:
            each = iter(values)
            with spans.span("mean", self.name):
                means = algorithm.mean([None if t is None else next(each) for t in tensors])
            return [tf.cast(mean, value.dtype) for mean, value in zip(means, values, strict=True)]

        if tf.executing_eagerly():
            found = exchange(*given)
        else:
            found = tf.py_function(exchange, given, [tensor.dtype for tensor in given])
        means = iter(found)
        return [None if t is None else tf.ensure_shape(next(means), t.shape) for t in tensors]

    def leave(self, wait: bool = False, *, averaged: bool = False) -> None:
        """Pushes the last changes and leaves the group, which goes on without this worker.

        With `wait` it returns once all have left, with the final weights in the variables.
        `averaged` is for last changes that are no training, and would be wrong if added up.
        """
        if self._algorithm:
            self._algorithm.leave(gives=True, averaged=averaged)
            self._algorithm = None
            self._weights.forget()
            self._counters.enter(self._session + 1)
        if wait and self._context.is_member:
            self._counters.await_end(self._session)
            self.pull()

    def _as_member(self, method: str) -> "LocalSGD | AsyncSGD":
        if self._algorithm is None:
            raise TFClusterError(
                f'{self._context.task} cannot call {method}() on "{self.name}": it '
                f"{'has left' if self._context.is_member else 'is not in'} the group. "
                "It can still pull()."
            )
        return self._algorithm


def choose_algorithm(
    context: TrainingContext,
    weights: "SharedWeights",
    counters: RoundCounters,
    mode: str,
    staleness: int | None,
) -> "LocalSGD | AsyncSGD":
    """Raises ValueError if another member of this session has chosen the other one."""
    from tfcluster.training.async_sgd import AsyncSGD
    from tfcluster.training.local_sgd import LocalSGD
    from tfcluster.training.shared_weights import first_given

    first, theirs = first_given(
        context, context.internal(f"{counters.session}/mode"), [context.task, mode]
    )
    if theirs != mode:
        raise context.mismatch(f"that on {first}", f'its mode is "{mode}", and not "{theirs}"')
    if mode == "sync":
        return LocalSGD(context, weights, counters)
    return AsyncSGD(weights, counters, len(context.members), staleness)
