"""Queues on the home server on which a waiter blocks until someone rings.

Each waiter has its own, so a frozen one cannot take what was meant for another. A ring carries no
news and may be stale: the waiter looks up what happened. A ring can also be lost, when its sender
is killed in mid-step, so a waiter looks anyway every RECHECK seconds.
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
from tfcluster.sync.operations.deadline import GLANCE, Deadline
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
        """What others need to ring it, in a form that fits a document."""
        self.ticket = 0
        self.listener: WorkItem[Any] | None = None


class WakeUpQueues:
    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._home = servers.home
        self._spare: list[WakeUpQueue] = []
        self._lock = threading.Lock()

    def take(self, deadline: Deadline) -> WakeUpQueue:
        with self._lock:
            for bell in self._spare:
                if bell.listener is None or bell.listener.finished:
                    self._spare.remove(bell)
                    bell.listener = None
                    return bell
        key = random_key()
        (handle,) = self._servers.call(
            self._home, lambda line: self._home.run(line, (_create, key)), deadline
        )
        return WakeUpQueue(key, handle)

    def give_back(self, bell: WakeUpQueue) -> None:
        if bell.listener is not None and not bell.listener.finished:
            bell.listener.abandon()
            self.ring([bell.address])
        with self._lock:
            self._spare.append(bell)

    def ring(self, addresses: Iterable[str]) -> None:
        """Does not wait, and does not fail."""
        handles = [string(base64.b64decode(address)) for address in addresses]

        def work(line: CallThread) -> None:
            for handle in handles:
                self._home.run(line, (_ring,), handle)

        if handles:
            with suppress(TFClusterError):
                self._servers.lines.start(work)

    def wait(self, bell: WakeUpQueue, seconds: float, news: Callable[[], bool]) -> None:
        """Returns when the bell rings, `news()` is true, or `seconds` have passed."""
        end = time.monotonic() + seconds
        if bell.listener is None:
            handle = string(bell.handle)
            bell.listener = self._servers.lines.start(
                lambda line: self._home.run(line, (_listen,), handle)
            )
        while not bell.listener.wait(min(GLANCE, end - time.monotonic())):
            self._home.check()
            self._servers.lines.check()
            if news() or time.monotonic() >= end:
                return
        # If listening failed, the look that follows fails too, and says why.
        bell.listener = None


def ring(handle: Tensor, token: Tensor) -> Tensor:
    return raw.QueueEnqueueV2(handle=graph.resource(handle), components=[token])


def listen(handle: Tensor) -> Tensor:
    return raw.QueueDequeueV2(handle=graph.resource(handle), component_types=[tf.bool])[0]


def _create(key: int) -> FeedsAndFetches:
    queue = raw.FIFOQueueV2(
        component_types=[tf.bool], container=graph.CONTAINER, shared_name=f"bell/{key:x}"
    )
    return [], [raw.SerializeTensor(tensor=queue)]


def _ring() -> FeedsAndFetches:
    handle = feed(tf.string)
    return [handle], [ring(handle, tf.constant(True))]


def _listen() -> FeedsAndFetches:
    handle = feed(tf.string)
    return [handle], [listen(handle)]
