"""The ways in which a worker of the `ps` benchmark reaches the variable."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from tfcluster.bench import stock
from tfcluster.bench.payload import vector
from tfcluster.names import task_name
from tfcluster.sync import SharedState
from tfcluster.sync.values.arrays import Array

if TYPE_CHECKING:
    from tfcluster.task.handle import Task

_NAME = "weights"


class PsClient(ABC):
    """One worker's access to a variable of `length` zeros. All workers must create one together."""

    def __init__(self, task: "Task", length: int) -> None:
        self.task, self.length = task, length
        self._addresses = task.cluster_spec["ps"]
        self._pulled: list[Array] = []

    @abstractmethod
    def push(self) -> None:
        """Returns once `vector(length)` has been added to the variable."""

    @abstractmethod
    def pull(self) -> None:
        """Lets go of the value before, as a training loop does, so its memory can be reused."""

    @abstractmethod
    def both(self) -> None: ...

    @abstractmethod
    def bytes_per_ps(self) -> list[int]: ...

    def pulled(self) -> list[Array]:
        """Hands over the parts of the last pull. Kept here, they would hold a segment of the ps."""
        parts, self._pulled = self._pulled, []
        return parts


class SharedClient(PsClient):
    """`task.variable` in its consistent mode, with numpy arrays in and out."""

    def __init__(self, task: "Task", length: int) -> None:
        super().__init__(task, length)
        self._variable = task.variable(_NAME, shape=length, dtype="float32")
        self._update = vector(length)

    def push(self) -> None:
        self._variable.assign_add(self._update)

    def pull(self) -> None:
        self._pulled = []
        self._pulled = [self._variable.read()]

    def both(self) -> None:
        self._pulled = []
        self.push()
        self.pull()

    def bytes_per_ps(self) -> list[int]:
        servers = {task_name("ps", index): at for index, at in enumerate(self._addresses)}
        state = SharedState(servers, self.task.name)
        try:
            return list(state.held_bytes().values())
        finally:
            state.close()


class _StockClient(PsClient):
    """One shard on each ps, and a session on the worker's own server.

    Through a session on a ps, feeds and fetches would be several times slower.
    """

    def __init__(self, task: "Task", length: int) -> None:
        import tensorflow as tf

        super().__init__(task, length)
        self._cuts = stock.shards(length, len(self._addresses))
        with tf.Graph().as_default() as graph:
            self._session = task.session(graph, config=stock.config())
            self._shards = []
            for index, cut in enumerate(self._cuts):
                with tf.device(stock.ps_device(index)):
                    self._shards.append(stock.zeros(f"{_NAME}{index}", (cut.stop - cut.start,)))
            with tf.device(stock.own_device(task)):
                sources = self._sources(vector(length))
            self._push, self._pull, self._both = self._steps(sources)
        if task.is_chief:
            self._session.run([shard.initializer for shard in self._shards])
        task.barrier("initialized").wait()

    def bytes_per_ps(self) -> list[int]:
        held = [4 * (cut.stop - cut.start) for cut in self._cuts]
        return held + [0] * (len(self._addresses) - len(held))

    def _steps(self, sources: list[Any]) -> tuple[Any, Any, Any]:
        import tensorflow as tf

        push, pull, both = [], [], []
        for index, (shard, source) in enumerate(zip(self._shards, sources, strict=True)):
            with tf.device(shard.device):
                push.append(stock.add(shard, source))
                value = shard.read_value()
                # In one step with the push, which saves stock a round trip.
                with tf.control_dependencies(push[-1:]):
                    updated = shard.read_value()
            with tf.device(stock.own_device(self.task)):
                pull.append(self._sink(index, value))
                both.append(self._sink(index, updated))
        return self._compile(push), self._compile(pull), self._compile(both)

    @abstractmethod
    def _sources(self, update: Array) -> list[Any]:
        """A tensor on this worker for each shard of the update."""

    @abstractmethod
    def _sink(self, index: int, value: Any) -> Any:
        """What to run to get a shard's value to this worker."""

    @abstractmethod
    def _compile(self, outputs: list[Any]) -> Any: ...


class VariableClient(_StockClient):
    """From a variable on the worker to one on the ps and back. No value enters Python."""

    def push(self) -> None:
        self._push()

    def pull(self) -> None:
        self._pull()

    def both(self) -> None:
        self._both()

    def pulled(self) -> list[Array]:
        return list(self._session.run(self._copies))

    def _sources(self, update: Array) -> list[Any]:
        self._copies = [stock.zeros("copy", shard.shape) for shard in self._shards]
        return [
            stock.holding(self._session, "update", update[cut]).read_value() for cut in self._cuts
        ]

    def _sink(self, index: int, value: Any) -> Any:
        return self._copies[index].assign(value, read_value=False)

    def _compile(self, outputs: list[Any]) -> Any:
        import tensorflow as tf

        with tf.device(stock.own_device(self.task)):
            return self._session.make_callable(tf.group(outputs))


class NumpyClient(_StockClient):
    """Feeds and fetches numpy arrays. It is spared joining the shards that it pulls."""

    def push(self) -> None:
        self._session.run(self._push, self._feed)

    def pull(self) -> None:
        self._pulled = []
        self._pulled = self._session.run(self._pull)

    def both(self) -> None:
        self._pulled = []
        self._pulled = self._session.run(self._both, self._feed)

    def _sources(self, update: Array) -> list[Any]:
        import tensorflow as tf

        self._feed = {
            tf.compat.v1.placeholder(tf.float32, shard.shape): update[cut]
            for shard, cut in zip(self._shards, self._cuts, strict=True)
        }
        # The identity keeps the feed on this worker, from where it takes the fast path of tensors.
        return [tf.identity(fed) for fed in self._feed]

    def _sink(self, index: int, value: Any) -> Any:
        import tensorflow as tf

        return tf.identity(value)

    def _compile(self, outputs: list[Any]) -> Any:
        return outputs
