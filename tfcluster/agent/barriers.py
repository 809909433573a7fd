"""Handles the arrivals of this host's tasks at barriers.

A barrier whose members are all on this host is run here. Any other is run by the launcher, the only
process that is connected to every host.
"""

from collections.abc import Iterable
from operator import countOf

from tfcluster.agent.task_socket import TaskConnection
from tfcluster.protocol.messages import (
    Arrive,
    BarrierAnswer,
    BarrierMembers,
    EnterBarrier,
    LeaveBarrier,
)
from tfcluster.protocol.rounds import BarrierRounds
from tfcluster.protocol.wire.channel import Channel
from tfcluster.system.event_loop import EventLoop

_LONGEST_BATCH_DELAY = 0.04


class HostBarriers:
    def __init__(
        self, loop: EventLoop, launcher: Channel, local_tasks: Iterable[str], logs: str
    ) -> None:
        self.rounds = BarrierRounds(loop, _answer, logs)
        self._launcher, self._local_tasks = launcher, set(local_tasks)
        # Each list of members gets a number, so that an arrival need not carry the list.
        self._groups: dict[tuple[str, ...], int] = {}
        self._local_members: dict[int, int] = {}  # how many, by group
        # These three are by the number of the connection.
        self._last_group: dict[int, tuple[list[str] | None, int]] = {}
        self._forwarded: dict[int, TaskConnection] = {}
        self._waiting: dict[int, tuple[str, int]] = {}

    def on_arrival(self, connection: TaskConnection, arrival: Arrive) -> None:
        # The decoder returns the same object for a repeated message, so `is` saves hashing names.
        members, group = self._last_group.get(connection.number, (None, 0))
        if members is not arrival.members:
            group = self._group_number(arrival.members)
            self._last_group[connection.number] = arrival.members, group
        if self._local_members[group] == len(arrival.members):
            self.rounds.arrive((arrival.barrier, group), arrival.members, connection, arrival)
            return
        self._forwarded[connection.number] = connection
        times = arrival.timeout, arrival.remind_after
        entry = EnterBarrier(
            arrival.task, connection.number, arrival.barrier, group, *times, arrival.data
        )
        self._waiting[connection.number] = key = arrival.barrier, group
        # The round needs this host's other members anyway, so their arrivals go in one write.
        # srun's connections delay a second write by 40 ms, until the first is acknowledged.
        if countOf(self._waiting.values(), key) < self._local_members[group] and min(times) > 1:
            self._launcher.defer(entry, _LONGEST_BATCH_DELAY)
        else:
            self._launcher.send(entry)

    def on_answer(self, answer: BarrierAnswer) -> None:
        for waiter in answer.waiters:
            self._waiting.pop(waiter, None)
        connections = [self._forwarded[each] for each in answer.waiters if each in self._forwarded]
        _answer(connections, [answer.data] if answer.data else [])

    def on_disconnect(self, connection: TaskConnection) -> None:
        self.rounds.withdraw(connection.task, connection)
        self._last_group.pop(connection.number, None)
        self._waiting.pop(connection.number, None)
        if self._forwarded.pop(connection.number, None):
            self._launcher.send(LeaveBarrier(connection.task, connection.number))

    def _group_number(self, members: list[str]) -> int:
        group = self._groups.setdefault(tuple(members), len(self._groups))
        if group not in self._local_members:
            self._local_members[group] = sum(member in self._local_tasks for member in members)
            if self._local_members[group] < len(members):
                self._launcher.send(BarrierMembers(group, members))
        return group


def _answer(connections: list[TaskConnection], buffers: list[bytes]) -> None:
    for connection in connections:
        if buffers:
            connection.channel.send_encoded(buffers)
        else:
            connection.channel.close()
