"""Runs barriers through the agent, which needs no TensorFlow and no trip over gRPC."""

import functools
import itertools

from tfcluster.errors import BarrierBroken, ClusterTimeout, LaunchError
from tfcluster.peers import Peers, PeerState
from tfcluster.protocol.messages import Arrive, RoundBroken, RoundPassed, RoundPending
from tfcluster.protocol.wire.blocking_channel import BlockingChannel
from tfcluster.protocol.wire.framing import encode
from tfcluster.sync import barrier
from tfcluster.task.agent_link import AgentLink

_AGENT_TIMEOUT = 5.0  # the agent keeps the deadline; this is for when it is frozen itself
# A signal that another thread caught does not end a receive, so return to Python this often.
_WAKE_UP_MS = 250


def _arrival(
    task: str, name: str, members: tuple[str, ...], timeout: float, remind: float, value: bytes
) -> bytes:
    return b"".join(encode(Arrive(task, name, list(members), timeout, remind, value)))


_plain_arrival = functools.lru_cache(_arrival)  # encoding costs as much as the rest of a wait


class AgentBarrierBackend:
    """Each wait has a connection to itself, so the answer wakes the waiting thread directly."""

    def __init__(self, link: AgentLink) -> None:
        self._link, self._clock = link, link.peers.clock
        self._idle: list[BlockingChannel] = []

    def meet(
        self, name: str, members: tuple[str, ...], value: bytes, timeout: float
    ) -> list[bytes]:
        try:
            return self._meet(name, members, value, timeout)
        except (OSError, EOFError) as error:
            if getattr(error, "errno", True) is None:
                raise  # such as a TimeoutError from the user's alarm handler
            raise LaunchError(
                f'{self._link.task} lost its agent at barrier "{name}": the run is ending.'
            ) from error

    def _meet(
        self, name: str, members: tuple[str, ...], value: bytes, timeout: float
    ) -> list[bytes]:
        began, task = self._clock(), self._link.task
        connection = self._connection()
        try:
            arrival = _arrival if value else _plain_arrival
            connection.socket.sendall(
                arrival(task, name, members, timeout, barrier.SLOW_WAIT, value)
            )
            answer = self._await_answer(connection, name, began, timeout)
        except BaseException:
            connection.close()  # which withdraws the arrival
            raise
        self._idle.append(connection)
        if isinstance(answer, RoundBroken):
            raise self._error(name, self._clock() - began, answer)
        if not answer.data:
            return [b""] * len(members)
        ends = itertools.pairwise(itertools.accumulate(answer.sizes, initial=0))
        return [answer.data[start:end] for start, end in ends]

    def _connection(self) -> BlockingChannel:
        try:
            return self._idle.pop()
        except IndexError:
            return self._link.dial("barrier")

    def _await_answer(
        self, connection: BlockingChannel, name: str, began: float, timeout: float
    ) -> RoundPassed | RoundBroken:
        while True:
            if not connection.wait(_WAKE_UP_MS):
                if self._clock() > began + timeout + _AGENT_TIMEOUT:
                    raise ClusterTimeout(
                        f'Barrier "{name}" got no answer from the agent of {self._link.task}. '
                        "Check whether that process is stopped or its host is overloaded."
                    )
                continue
            answer = connection.receive()
            if isinstance(answer, (RoundPassed, RoundBroken)):
                return answer
            if isinstance(answer, RoundPending):
                barrier.warn_slow(name, self._clock() - began, answer.missing, self._link.peers)

    def _error(self, name: str, waited: float, broken: RoundBroken) -> BarrierBroken:
        peers = Peers()
        for task, state in broken.states.items():
            peers.update(task, PeerState(**state))
        if broken.quitter is None:
            return barrier.broken_error(name, waited, broken.missing, peers)
        if broken.quitter == self._link.task:
            return barrier.timeout_error(name, waited, broken.missing, peers)
        return barrier.abandoned_error(name, waited, broken.missing, peers, quitter=broken.quitter)
