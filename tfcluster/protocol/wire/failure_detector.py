"""Notices a connection that has gone dead without an end, as in a network partition."""

from collections.abc import Callable

from tfcluster.protocol.wire.channel import Channel
from tfcluster.system.event_loop import EventLoop, Timer

LOOKS = 10


class FailureDetector:
    """It counts looks and not seconds, so that a pause of this process is not blamed on the other.

    Any byte is a sign of life, since a heartbeat may be queued behind a large message.
    """

    def __init__(self, loop: EventLoop, channel: Channel, on_silence: Callable[[], object]) -> None:
        self._loop, self._channel, self._on_silence = loop, channel, on_silence
        self._timeout = 0.0
        self._timer: Timer | None = None

    def allow(self, seconds: float) -> None:
        if seconds != self._timeout:
            self._timeout = seconds
            if self._timer:
                self._timer.cancel()
            self._look(-1, 0)

    def _look(self, before: int, quiet: int) -> None:
        if self._channel.closed:
            return
        heard = self._channel.received
        quiet = quiet + 1 if heard == before else 0
        if quiet < LOOKS:
            self._timer = self._loop.later(self._timeout / LOOKS, lambda: self._look(heard, quiet))
        else:
            self._on_silence()
