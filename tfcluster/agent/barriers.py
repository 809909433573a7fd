"""Takes arrivals at barriers. Those among this host's tasks are settled here, and the rest by the
launcher, the only process that is connected to every host."""

from collections.abc import Iterable

from tfcluster.agent.switchboard import Line
from tfcluster.protocol.channel import Channel
from tfcluster.protocol.loop import Loop
from tfcluster.protocol.messages import Answer, Arrive, Enter, Group, Leave
from tfcluster.protocol.rounds import Rounds


class Barriers:
    def __init__(self, loop: Loop, launcher: Channel, own: Iterable[str], logs: str) -> None:
        self.rounds = Rounds(loop, _answer, logs)
        self._launcher, self._own = launcher, set(own)
        # A number spares each arrival the list of members. None marks a group of this host.
        self._groups: dict[tuple[str, ...], int | None] = {}
        self._passed_on: dict[int, Line] = {}

    def on_arrival(self, line: Line, arrival: Arrive) -> None:
        members = tuple(arrival.members)
        group = self._groups.get(members, -1)
        if group == -1:
            group = None if self._own.issuperset(members) else len(self._groups)
            self._groups[members] = group
            if group is not None:
                self._launcher.send(Group(group, arrival.members))
        if group is None:
            self.rounds.arrive((arrival.barrier, members), arrival.members, line, arrival)
            return
        self._passed_on[line.number] = line
        times = arrival.timeout, arrival.remind_after
        self._launcher.send(
            Enter(arrival.task, line.number, arrival.barrier, group, *times, arrival.data)
        )

    def on_answer(self, answer: Answer) -> None:
        lines = [self._passed_on[seat] for seat in answer.seats if seat in self._passed_on]
        _answer(lines, [answer.data] if answer.data else [])

    def on_hangup(self, line: Line) -> None:
        self.rounds.withdraw(line.task, line)
        if self._passed_on.pop(line.number, None):
            self._launcher.send(Leave(line.task, line.number))


def _answer(lines: list[Line], buffers: list[bytes]) -> None:
    for line in lines:
        if buffers:
            line.channel.send_encoded(buffers)
        else:
            line.channel.close()
