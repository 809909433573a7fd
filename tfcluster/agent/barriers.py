"""Takes arrivals at barriers. Those among this host's tasks are settled here, and the rest by the
launcher, the only process that is connected to every host."""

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

_LONGEST_HOLD = 0.04


class HostBarriers:
    def __init__(self, loop: EventLoop, launcher: Channel, own: Iterable[str], logs: str) -> None:
        self.rounds = BarrierRounds(loop, _answer, logs)
        self._launcher, self._own = launcher, set(own)
        # A number spares each arrival the list of members.
        self._groups: dict[tuple[str, ...], int] = {}
        self._last: dict[int, tuple[list[str] | None, int]] = {}
        self._passed_on: dict[int, TaskConnection] = {}
        self._own_members: dict[int, int] = {}
        self._waiting: dict[int, tuple[str, int]] = {}

    def on_arrival(self, line: TaskConnection, arrival: Arrive) -> None:
        # A repeated message is the same object, so a loop need not walk the names each time.
        members, group = self._last.get(line.number, (None, 0))
        if members is not arrival.members:
            group = self._number(arrival.members)
            self._last[line.number] = arrival.members, group
        if self._own_members[group] == len(arrival.members):
            self.rounds.arrive((arrival.barrier, group), arrival.members, line, arrival)
            return
        self._passed_on[line.number] = line
        times = arrival.timeout, arrival.remind_after
        entry = EnterBarrier(
            arrival.task, line.number, arrival.barrier, group, *times, arrival.data
        )
        self._waiting[line.number] = key = arrival.barrier, group
        # The round needs this host's other members anyway, and one write for all is much faster:
        # srun's connections keep a second one back for 40 ms, until the first is acknowledged.
        if countOf(self._waiting.values(), key) < self._own_members[group] and min(times) > 1:
            self._launcher.hold(entry, _LONGEST_HOLD)
        else:
            self._launcher.send(entry)

    def on_answer(self, answer: BarrierAnswer) -> None:
        for waiter in answer.waiters:
            self._waiting.pop(waiter, None)
        lines = [self._passed_on[waiter] for waiter in answer.waiters if waiter in self._passed_on]
        _answer(lines, [answer.data] if answer.data else [])

    def on_hangup(self, line: TaskConnection) -> None:
        self.rounds.withdraw(line.task, line)
        self._last.pop(line.number, None)
        self._waiting.pop(line.number, None)
        if self._passed_on.pop(line.number, None):
            self._launcher.send(LeaveBarrier(line.task, line.number))

    def _number(self, members: list[str]) -> int:
        group = self._groups.setdefault(tuple(members), len(self._groups))
        if group not in self._own_members:
            self._own_members[group] = sum(member in self._own for member in members)
            if self._own_members[group] < len(members):
                self._launcher.send(BarrierMembers(group, members))
        return group


def _answer(lines: list[TaskConnection], buffers: list[bytes]) -> None:
    for line in lines:
        if buffers:
            line.channel.send_encoded(buffers)
        else:
            line.channel.close()
