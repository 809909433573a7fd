"""Notices a connection that has died without being closed, as in a network partition."""

from collections.abc import Callable
from functools import partial

from tfcluster.protocol.wire.channel import Channel
from tfcluster.system.event_loop import EventLoop, Timer

CHECKS_PER_TIMEOUT = 10


class FailureDetector:
    """Calls `on_failure` after `CHECKS_PER_TIMEOUT` checks in a row at which nothing had arrived.

    It counts checks and not seconds, so that a pause of this process is not blamed on the other.
    Any byte is a sign of life, since a heartbeat may be queued behind a large message.
    """

    def __init__(self, loop: EventLoop, channel: Channel, on_failure: Callable[[], object]) -> None:
        self._loop, self._channel, self._on_failure = loop, channel, on_failure
        self._timeout = 0.0
        self._timer: Timer | None = None

    def set_timeout(self, seconds: float) -> None:
        """Sets the timeout. A new value starts the count afresh."""
        if seconds != self._timeout:
            self._timeout = seconds
            if self._timer:
                self._timer.cancel()
            self._check(-1, 0)

    def _check(self, before: int, misses: int) -> None:
        if self._channel.closed:
            return
        received = self._channel.received
        misses = misses + 1 if received == before else 0
        if misses < CHECKS_PER_TIMEOUT:
            again = partial(self._check, received, misses)
            self._timer = self._loop.later(self._timeout / CHECKS_PER_TIMEOUT, again)
        else:
            self._on_failure()
