"""One worker's copy of a shared model. TensorFlow is imported when one is made."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tfcluster.errors import TFClusterError
from tfcluster.names import list_tasks
from tfcluster.tracing import spans
from tfcluster.training.clocks import Clocks
from tfcluster.training.settings import check_mode
from tfcluster.training.site import Site

if TYPE_CHECKING:
    from tfcluster.training.async_sgd import AsyncSGD
    from tfcluster.training.local_sgd import LocalSGD
    from tfcluster.training.shared_weights import SharedWeights


class Replica:
    """What `task.share` returns. Use it from one thread."""

    def __init__(
        self,
        site: Site,
        variables: Iterable[Any],
        mode: str,
        staleness: int | None,
        overwrite: bool,
    ) -> None:
        from tfcluster.training.shared_weights import SharedWeights

        check_mode(mode, staleness)
        self.name, self.mode, self.staleness = site.name, mode, staleness
        self._site, self._weights = site, SharedWeights(site, variables)
        self._algorithm: LocalSGD | AsyncSGD | None = None
        self._weights.open()
        if site.is_member:
            self._clocks = Clocks(site)
            self._session = self._clocks.session
            self._algorithm = choose_algorithm(site, self._weights, self._clocks, mode, staleness)
            if overwrite:
                barrier = site.barrier(f"{self.name} round", site.members)
                barrier.wait()  # everyone has pulled the last of the old weights
                if site.task == site.members[0]:
                    self._weights.variable.assign(self._weights.packing.pack())
                barrier.wait()
        self.pull()

    def __repr__(self) -> str:
        return f'<Replica of "{self.name}", {self.mode}, among {list_tasks(self._site.members)}>'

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
            self._clocks.enter(self._session + 1)
        if wait and self._site.is_member:
            self._clocks.await_end(self._session)
            self.pull()

    def _as_member(self, method: str) -> "LocalSGD | AsyncSGD":
        if self._algorithm is None:
            raise TFClusterError(
                f'{self._site.task} cannot call {method}() on "{self.name}": it '
                f"{'has left' if self._site.is_member else 'is not in'} the group. "
                "It can still pull()."
            )
        return self._algorithm


def choose_algorithm(
    site: Site, weights: "SharedWeights", clocks: Clocks, mode: str, staleness: int | None
) -> "LocalSGD | AsyncSGD":
    """Raises ValueError if another member of this session has chosen the other one."""
    from tfcluster.training.async_sgd import AsyncSGD
    from tfcluster.training.local_sgd import LocalSGD
    from tfcluster.training.shared_weights import first_given

    first, theirs = first_given(site, site.internal(f"{clocks.session}/mode"), [site.task, mode])
    if theirs != mode:
        raise site.mismatch(f"that on {first}", f'its mode is "{mode}", and not "{theirs}"')
    if mode == "sync":
        return LocalSGD(site, weights, clocks)
    return AsyncSGD(weights, clocks, len(site.members), staleness)
