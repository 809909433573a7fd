"""Settles the barriers whose members are on several hosts: a message per task, one per host."""

from collections import defaultdict
from collections.abc import Callable

from tfcluster.protocol.messages import Answer, Enter, Group, Leave, Message
from tfcluster.protocol.rounds import Rounds
from tfcluster.system.event_loop import Loop

Seat = tuple[str, int]  # a host, and its number for the waiter's connection


class Barriers:
    def __init__(self, loop: Loop, send: Callable[[str, Message], None], logs: str) -> None:
        self.rounds: Rounds[Seat] = Rounds(loop, self._answer, logs)
        self._send = send
        self._distinct: dict[tuple[str, ...], tuple[int, list[str]]] = {}
        self._groups: dict[tuple[str, int], tuple[int, list[str]]] = {}  # by a host's own number

    def on_message(self, host: str, message: Group | Enter | Leave) -> None:
        match message:
            case Enter():
                number, members = self._groups[host, message.group]
                key, seat = (message.barrier, number), (host, message.seat)
                self.rounds.arrive(key, members, seat, message)
            case Group():
                fresh = len(self._distinct), message.members
                known = self._distinct.setdefault(tuple(message.members), fresh)
                self._groups[host, message.number] = known
            case Leave():
                self.rounds.withdraw(message.task, (host, message.seat))

    def _answer(self, seats: list[Seat], buffers: list[bytes]) -> None:
        by_host, data = defaultdict(list), b"".join(buffers)
        for host, number in seats:
            by_host[host].append(number)
        for host, numbers in by_host.items():
            self._send(host, Answer(numbers, data))
