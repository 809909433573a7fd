"""Keeps a task that only noticed a lost pod from being taken for the cause."""

from tfcluster.kubernetes.runtime.seat import Seat
from tfcluster.launcher.policy.diagnosis import is_consequence
from tfcluster.launcher.policy.records import Attempt
from tfcluster.names import STATE_TASK
from tfcluster.protocol.messages import Cleared, Exited, Message


class Witnesses:
    """A pod that is killed says nothing, so its peers' errors come well before it is missed.

    They are held back until every other pod has reported since, or is known to be lost.
    """

    def __init__(self, seats: dict[str, Seat]) -> None:
        self._seats = seats
        self._held: dict[str, tuple[float, list[Message]]] = {}

    def in_order(self, events: list[Message], now: float) -> list[Message]:
        ready: list[Message] = []
        for event in events:
            if isinstance(event, Cleared) and event.task in self._held:
                self._held[event.task][1].append(event)
            elif isinstance(event, Exited) and self._only_noticed(event):
                self._held[event.task] = (now, [event])
            else:
                ready.append(event)
        pods = (seat for seat in self._seats.values() if seat.has_pod and seat.task != STATE_TASK)
        all_heard = min((seat.heard for seat in pods), default=now + 1)
        for task in [task for task, (since, _) in self._held.items() if since < all_heard]:
            ready += self._held.pop(task)[1]
        return ready

    def _only_noticed(self, event: Exited) -> bool:
        output = self._seats[event.task].output
        return event.code != 0 and is_consequence(Attempt(code=event.code), output)
