"""One queue as a process sees it. Each call is an operation, and all have one topic.

So a call comes after whatever an interrupted one of this process had left to undo.
"""

from functools import partial
from typing import Any

from tfcluster.errors import TFClusterError
from tfcluster.sync.operations.call_threads import CallThread
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.operations.operation import Operation
from tfcluster.sync.primitives.wake_up import WakeUpQueues
from tfcluster.sync.queues import steps, waiters
from tfcluster.sync.queues.record import QueueRecord
from tfcluster.sync.queues.request import QueueRequest
from tfcluster.sync.rpc.graph import BRIEF
from tfcluster.sync.rpc.link import ints
from tfcluster.sync.rpc.servers import Servers
from tfcluster.sync.values import encoding
from tfcluster.tracing import spans


class QueueStore:
    def __init__(self, servers: Servers, wake_ups: WakeUpQueues, name: str, capacity: int) -> None:
        self._servers, self._wake_ups, self._topic = servers, wake_ups, ("queue", name)
        self._record = servers.perform(self._topic, partial(QueueRecord, servers, name, capacity))

    def put(self, item: bytes, timeout: float) -> None:
        def work(deadline: Deadline) -> None:
            with spans.span("put", self._record.name):
                QueueRequest(self._servers, self._wake_ups, self._record, "put").run(item, deadline)

        self._servers.perform_separately(self._topic, work, self._servers.deadline(timeout))

    def get(self, timeout: float) -> Any:
        """No line may come after `hand_over`, here or above: an interrupt there loses the item."""
        deadline = self._servers.deadline(timeout)
        return Operation(self._servers, self._topic, self._get, deadline).hand_over()

    def size(self) -> int:
        look = partial(waiters.look, self._servers, self._record)
        return self._servers.perform(self._topic, look).size

    def close(self) -> None:
        servers, key = self._servers, ints(self._record.key)

        def mark(thread: CallThread) -> None:
            servers.run_once(servers.home, BRIEF, thread, (steps.close,), key)

        def work(deadline: Deadline) -> None:
            servers.call(servers.home, mark, deadline)
            waiters.wake_due(servers, self._wake_ups, self._record, deadline)

        servers.perform(self._topic, work)

    def _get(self, deadline: Deadline) -> Any:
        name = self._record.name
        with spans.span("get", name):
            request = QueueRequest(self._servers, self._wake_ups, self._record, "get")
            item = request.run(b"", deadline)
            try:
                return encoding.decode(item)
            except ValueError as error:
                raise TFClusterError(
                    f'The first item of queue "{name}" cannot be read ({error}), and stays in it. '
                    "Check that all tasks run the same version of tfcluster."
                ) from None
