"""A task's handle on a queue."""

from typing import TYPE_CHECKING, Any

from tfcluster.errors import QueueClosed
from tfcluster.sync.values import encoding
from tfcluster.sync.values.arguments import checked_timeout

if TYPE_CHECKING:
    from tfcluster.sync.queues.store import QueueStore


class Queue:
    """A bounded FIFO on the home server, for any number of tasks and threads on either side.

    Each item is got once, and each producer's in the order of its puts. Every method raises
    PeerLost if that server dies, freezes or was restarted.
    """

    def __init__(self, name: str, capacity: int, store: "QueueStore", timeout: float) -> None:
        self.name, self.capacity = name, capacity
        self._store, self._timeout = store, timeout

    def __repr__(self) -> str:
        return f'<Queue "{self.name}" capacity={self.capacity}>'

    def __reduce__(self) -> Any:
        raise TypeError("a Queue stays in its own process, so open it by its name in the other")

    def __len__(self) -> int:
        """How many items it holds at this moment."""
        return self._store.size()

    def __iter__(self) -> "Queue":
        """Not a generator, which after a timeout would end as if the queue had been closed."""
        return self

    def __next__(self) -> Any:
        """Gets items until it is closed and empty. Each wait has the default timeout."""
        try:
            return self.get()
        except QueueClosed:
            raise StopIteration from None

    def put(self, item: object, timeout: float | None = None) -> None:
        """Adds plain data or arrays, at most 1 MiB once encoded. It waits while the queue is full.

        After ClusterTimeout or QueueClosed, the item was not put. After an interrupt or PeerLost,
        it is put before this process next uses the queue, or never.
        """
        seconds = checked_timeout(timeout, self._timeout)
        self._store.put(encoding.encode(item, f'Queue "{self.name}"'), seconds)

    def get(self, timeout: float | None = None) -> Any:
        """Takes the first item, and waits for one. If it raises, it has taken none.

        Raises ClusterTimeout after `timeout` seconds, and QueueClosed once it is closed and empty.
        """
        return self._store.get(checked_timeout(timeout, self._timeout))

    def close(self) -> None:
        """Refuses further puts, for all tasks and for good. The items in it can still be got."""
        self._store.close()
