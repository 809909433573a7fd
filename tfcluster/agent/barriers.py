"""Barriers among this host's tasks, at the cost of one message to the agent and one back."""

import math
import time
from dataclasses import asdict, dataclass, field

from tfcluster.agent.switchboard import Line
from tfcluster.peers import RETURN_PATIENCE, Peers, PeerState
from tfcluster.protocol.framing import encode
from tfcluster.protocol.loop import Loop, Timer
from tfcluster.protocol.messages import Arrive, Awaiting, Broken, News, Passed

Key = tuple[str, ...]  # the barrier's name, then its members
_PASSED = encode(Passed([], b""))


@dataclass(slots=True)
class _Waiter:
    line: Line
    value: bytes
    deadline: float
    reminder: float


@dataclass(slots=True)
class _Round:
    members: list[str]
    began: float
    waiters: dict[str, _Waiter] = field(default_factory=dict)

    @property
    def missing(self) -> list[str]:
        return [member for member in self.members if member not in self.waiters]


class Barriers:
    """A round exists only while somebody waits in it, so a broken one leaves nothing to reset."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._timer: Timer | None = None
        self._wake_at = math.inf
        self.reset()

    def reset(self) -> None:
        self._rounds: dict[Key, _Round] = {}
        self._peers = Peers()
        self._gone: set[str] = set()

    def on_arrival(self, line: Line, arrival: Arrive) -> None:
        now = time.monotonic()
        key = (arrival.barrier, *arrival.members)
        round_ = self._rounds.get(key)
        if round_ and (earlier := round_.waiters.get(arrival.task)):
            # The task's last wait was interrupted, and its hang-up has not been seen yet.
            earlier.line.channel.close()
            round_ = self._rounds.get(key)
        if round_ is None:
            round_ = self._rounds[key] = _Round(arrival.members, now)
        waiter = _Waiter(line, arrival.data, now + arrival.timeout, now + arrival.remind_after)
        round_.waiters[arrival.task] = waiter
        if len(round_.waiters) == len(round_.members):
            values = [round_.waiters[member].value for member in round_.members]
            passed = (
                encode(Passed([*map(len, values)], b"".join(values))) if any(values) else _PASSED
            )
            self._end(key, passed)
        elif self._gone:
            self._review(key)
        elif waiter.deadline < self._wake_at or waiter.reminder < self._wake_at:
            self._wake_by(min(waiter.deadline, waiter.reminder))

    def on_hangup(self, line: Line) -> None:
        """A waiter that is interrupted or killed takes its arrival back."""
        for key, round_ in list(self._rounds.items()):
            if line.task in round_.waiters and round_.waiters[line.task].line is line:
                del round_.waiters[line.task]
                self._review(key)

    def on_news(self, news: News) -> None:
        state = PeerState(**news.state)
        left = state.departures > self._peers[news.task].departures
        self._peers.update(news.task, state)
        (self._gone.add if state.gone else self._gone.discard)(news.task)
        for key, round_ in list(self._rounds.items()) if left else ():
            if not state.alive:
                round_.waiters.pop(news.task, None)
            if news.task in round_.missing:
                gone = self._gone | {news.task}  # it may have been sent its next call already
                self._break(key, [member for member in round_.missing if member in gone])

    def _review(self, key: Key) -> None:
        now, round_ = time.monotonic(), self._rounds[key]
        gone = [member for member in round_.missing if member in self._gone]
        given_up = round_.began + RETURN_PATIENCE
        late = [task for task, waiter in round_.waiters.items() if waiter.deadline <= now]
        if not round_.waiters:
            del self._rounds[key]
        elif gone and (now >= given_up or not all(self._peers[task].alive for task in gone)):
            self._break(key, gone)
        elif late:
            self._break(key, round_.missing, quitter=late[0])
        else:
            if gone:
                self._wake_by(given_up)
            for waiter in round_.waiters.values():
                if waiter.reminder <= now:
                    waiter.reminder = math.inf
                    waiter.line.channel.send(Awaiting(round_.missing))
                self._wake_by(min(waiter.deadline, waiter.reminder))

    def _break(self, key: Key, missing: list[str], quitter: str | None = None) -> None:
        states = {task: asdict(self._peers[task]) for task in missing}
        self._end(key, encode(Broken(missing, quitter, states)))

    def _end(self, key: Key, buffers: list[bytes]) -> None:
        for waiter in self._rounds.pop(key).waiters.values():
            waiter.line.channel.send_encoded(buffers)

    def _wake_by(self, when: float) -> None:
        # One timer for all: a timer per wait would cost as much as the round itself.
        if when < self._wake_at:
            if self._timer:
                self._timer.cancel()
            self._wake_at = when
            self._timer = self._loop.later(when - time.monotonic(), self._wake)

    def _wake(self) -> None:
        self._wake_at = math.inf
        for key in list(self._rounds):
            self._review(key)
