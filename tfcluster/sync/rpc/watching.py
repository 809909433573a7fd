"""The caller's side of an operation: it waits for the call thread, and names a server that fails.

The call thread may hang inside TensorFlow for ever. So it only notes which server it is calling,
and the waiting thread keeps the deadline and checks whether that server is known to be dead.
"""

import time
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tfcluster.errors import PeerLost
from tfcluster.sync.operations.activity import Waiting
from tfcluster.sync.operations.call_threads import WorkItem
from tfcluster.sync.operations.deadline import POLL_INTERVAL, Deadline
from tfcluster.sync.rpc.link import ServerLink

if TYPE_CHECKING:
    from tfcluster.sync.rpc.servers import Servers

T = TypeVar("T")

GRACE = 2.0
"""A server gets at least this long to answer, or a short timeout would report it as dead."""

_PEER_CONNECT_TIMEOUT = 30.0
"""How long servers get to connect to each other, once each of them answers this client."""


class CallInFlight(NamedTuple):
    link: ServerLink
    deadline: Deadline


class CallWatcher:
    def __init__(self, servers: "Servers") -> None:
        self._servers = servers

    def watch(self, item: WorkItem[T]) -> T:
        """Waits for the result. Raises PeerLost if a server that it calls is dead or silent."""
        while not item.wait(POLL_INTERVAL):
            self._servers.threads.check()
            item.last_watched = time.monotonic()
            if call := item.call:
                with Waiting("server", waited=POLL_INTERVAL) as waiting:
                    waiting.on(call.link.tasks)
                    self._watch_call(item, call)
        return item.take_result()

    def _watch_call(self, item: WorkItem[Any], call: CallInFlight) -> None:
        servers, (link, deadline) = self._servers, call
        grace = GRACE - POLL_INTERVAL  # `watch` has waited one interval already
        answer = servers.deadline(max(deadline.left, grace))
        connecting = servers.deadline(_PEER_CONNECT_TIMEOUT)
        while not item.wait(answer.sleep_time(POLL_INTERVAL)) and item.call is call:
            item.last_watched = time.monotonic()
            servers.check(link)
            servers.threads.check()
            if answer.left <= 0:
                # On a busy host, preparing a step for its first use can take all of the grace.
                if (left := grace - (time.monotonic() - link.preparing_until)) <= 0:
                    item.abandon()
                    raise self._no_answer_error(link, deadline)
                answer = servers.deadline(min(left, POLL_INTERVAL))
            if len(link.tasks) > 1 and not link.connected and connecting.left <= 0:
                if self._first_silent() is None and not item.wait(GRACE) and not link.connected:
                    raise self._partition_error(deadline)
                connecting = servers.deadline(_PEER_CONNECT_TIMEOUT)

    def _first_silent(self) -> ServerLink | None:
        try:
            self._servers.ping_all(self._servers.deadline(0))
        except PeerLost as error:
            return next(link for link in self._servers.links if link.name == error.task)
        return None

    def _partition_error(self, deadline: Deadline) -> PeerLost:
        home, tasks = self._servers.home, self._servers.spanning.tasks
        return home.lost_error(
            f"A step across {', '.join(tasks)} did not end within "
            f"{deadline.waited:.1f} s, though each of them answers. Check that {home.name} "
            'can reach the others: where a proxy is set, start them with grpc_proxy="". '
            "If they are only busy, raise the `sync` timeout."
        )

    def _no_answer_error(self, link: ServerLink, deadline: Deadline) -> PeerLost:
        if len(link.tasks) > 1:
            culprit = self._first_silent()
            if culprit is None:
                return self._partition_error(deadline)
            link = culprit
        advice = (
            "It is frozen, overloaded or cut off. Check on it, or raise the `sync` timeout."
            if link.connected
            else "Check that it was started, and that it runs a TensorFlow server at that address."
        )
        return link.lost_error(
            f"{link.name}, which holds shared state, did not answer at {link.address} within "
            f"{deadline.waited:.1f} s. {advice}"
        )
