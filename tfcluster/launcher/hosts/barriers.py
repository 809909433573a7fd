"""Settles the barriers whose members are on several hosts.

Each arrival is a message from its host's agent. A round's answer is one message to each host.
"""

from collections import defaultdict
from collections.abc import Callable

from tfcluster.protocol.messages import (
    BarrierAnswer,
    BarrierMembers,
    EnterBarrier,
    LeaveBarrier,
    Message,
)
from tfcluster.protocol.rounds import BarrierRounds
from tfcluster.system.event_loop import EventLoop

RemoteWaiter = tuple[str, int]  # a host, and its number for the waiter's connection


class CrossHostBarriers:
    def __init__(self, loop: EventLoop, send: Callable[[str, Message], None], logs: str) -> None:
        self.rounds: BarrierRounds[RemoteWaiter] = BarrierRounds(loop, self._answer, logs)
        self._send = send
        self._groups_by_members: dict[tuple[str, ...], tuple[int, list[str]]] = {}
        self._groups: dict[tuple[str, int], tuple[int, list[str]]] = {}  # by a host's own number

    def on_message(self, host: str, message: BarrierMembers | EnterBarrier | LeaveBarrier) -> None:
        match message:
            case EnterBarrier():
                number, members = self._groups[host, message.group]
                key, waiter = (message.barrier, number), (host, message.waiter)
                self.rounds.arrive(key, members, waiter, message)
            case BarrierMembers():
                fresh = len(self._groups_by_members), message.members
                known = self._groups_by_members.setdefault(tuple(message.members), fresh)
                self._groups[host, message.number] = known
            case LeaveBarrier():
                self.rounds.withdraw(message.task, (host, message.waiter))

    def _answer(self, waiters: list[RemoteWaiter], buffers: list[bytes]) -> None:
        by_host, data = defaultdict(list), b"".join(buffers)
        for host, number in waiters:
            by_host[host].append(number)
        for host, numbers in by_host.items():
            self._send(host, BarrierAnswer(numbers, data))
