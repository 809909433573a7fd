"""Wake-up queues: a waiter blocks on a queue on the home server until someone puts a token in it.

Each waiter has its own, so a frozen one cannot take what was meant for another. A wake-up carries
no information and may be stale, so the waiter then looks up what happened. It can also be lost,
when its sender is killed in mid-step, so a waiter looks anyway every RECHECK seconds.
"""

import base64
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import tensorflow as tf

from tfcluster.errors import TFClusterError
from tfcluster.sync.operations.call_threads import CallThread, WorkItem, random_key
from tfcluster.sync.operations.deadline import POLL_INTERVAL, Deadline
from tfcluster.sync.rpc import graph
from tfcluster.sync.rpc.graph import Tensor, feed, raw
from tfcluster.sync.rpc.link import string
from tfcluster.sync.rpc.servers import Servers
from tfcluster.sync.rpc.session import FeedsAndFetches

RECHECK = 1.0


class WakeUpQueue:
    def __init__(self, key: int, handle: bytes) -> None:
        self.key = key
        self.handle = handle
        self.address = base64.b64encode(handle).decode()
        """What others need to wake its waiter, in a form that fits a JSON document."""
        self.sequence_number = 0
        self.listener: WorkItem[Any] | None = None
        """The work that is blocked on the queue."""


class WakeUpQueues:
    """One client's queues. They are reused, since a server never frees one."""

    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._home = servers.home
        self._spare: list[WakeUpQueue] = []
        self._lock = threading.Lock()

    def take(self, deadline: Deadline) -> WakeUpQueue:
        with self._lock:
            for wake_up in self._spare:
                if wake_up.listener is None or wake_up.listener.finished:
                    self._spare.remove(wake_up)
                    wake_up.listener = None
                    return wake_up
        key = random_key()
        (handle,) = self._servers.run(self._home, (_create, key), deadline)
        return WakeUpQueue(key, handle)

    def give_back(self, wake_up: WakeUpQueue) -> None:
        if wake_up.listener is not None and not wake_up.listener.finished:
            wake_up.listener.abandon()
            self.wake([wake_up.address])
        with self._lock:
            self._spare.append(wake_up)

    def wake(self, addresses: Iterable[str]) -> None:
        """Does not wait, and does not fail."""
        handles = [string(base64.b64decode(address)) for address in addresses]

        def work(thread: CallThread) -> None:
            for handle in handles:
                self._home.run(thread, (_wake,), handle)

        if handles:
            with suppress(TFClusterError):
                self._servers.threads.start(work)

    def wake_now(self, handles: Iterable[bytes], deadline: Deadline) -> None:
        """Returns once they are woken, so that this process may exit."""
        for handle in handles:
            self._servers.run(self._home, (_wake,), deadline, string(handle))

    def wait(self, wake_up: WakeUpQueue, seconds: float, stop_early: Callable[[], bool]) -> bool:
        """Returns True when woken, and False when `stop_early()` is true or `seconds` are over."""
        end = time.monotonic() + seconds
        if wake_up.listener is None:
            handle = string(wake_up.handle)
            wake_up.listener = self._servers.threads.start(
                lambda thread: self._home.run(thread, (_listen,), handle)
            )
        while not wake_up.listener.wait(min(POLL_INTERVAL, end - time.monotonic())):
            self._home.check()
            self._servers.threads.check()
            if stop_early() or time.monotonic() >= end:
                return False
        # If listening failed, the caller's next step fails too, and says why.
        wake_up.listener = None
        return True


def wake(handle: Tensor, token: Tensor) -> Tensor:
    return raw.QueueEnqueueV2(handle=graph.resource(handle), components=[token])


def listen(handle: Tensor) -> Tensor:
    return raw.QueueDequeueV2(handle=graph.resource(handle), component_types=[tf.bool])[0]


def _create(key: int) -> FeedsAndFetches:
    """All names are equally long, and so are all handles. A step can thus cut one from a text."""
    queue = raw.FIFOQueueV2(
        component_types=[tf.bool], container=graph.CONTAINER, shared_name=f"bell/{key:016x}"
    )
    return [], [raw.SerializeTensor(tensor=queue)]


def _wake() -> FeedsAndFetches:
    handle = feed(tf.string)
    return [handle], [wake(handle, tf.constant(True))]


def _listen() -> FeedsAndFetches:
    handle = feed(tf.string)
    return [handle], [listen(handle)]
