"""The connected members of a group, and the steps that begin and end each of their rounds.

The members of a host are all linked to each other. Its first is its leader, and the leaders are
all linked too. A round has three steps:

1. Each member arrives with a digest of its call, and learns whether all have the same one.
2. The data moves. A member that is done holds all that it needs for the result.
3. Each votes. Whoever has everyone's vote knows that all hold the result, and returns it.

So if one member returns, every other can. A member that cannot go on withdraws: it hangs up, which
wakes the others, and from then on learns the round's fate only from `membership/termination.py`.
A communicator is never used again after that, so nothing of a broken round reaches the next.
"""

import mmap
import socket
from collections.abc import Callable, Sequence
from typing import Any

from tfcluster.collectives.exchange.links import LinkBroken, Links
from tfcluster.collectives.exchange.workspace import Workspace

_ARRIVED, _MIXED, _AGREED, _STEP, _VOTE, _WITHDRAWN = b"A", b"M", b"=", b"S", b"V", b"W"


class Communicator:
    result: Callable[[], Any] | None = None
    """Makes this round's result, from the moment of the vote."""

    def __init__(
        self,
        identifier: str,
        rank: int,
        hosts: Sequence[Sequence[int]],
        sockets: dict[int, socket.socket],
        memory: mmap.mmap,
    ) -> None:
        """`hosts` has the ranks on each host, in rising order."""
        self.id, self.rank, self.hosts = identifier, rank, hosts
        self.size = sum(map(len, hosts))
        self.host = next(index for index, ranks in enumerate(hosts) if rank in ranks)
        self.local = hosts[self.host]
        self.local_rank = self.local.index(rank)
        self.leaders = [ranks[0] for ranks in hosts]
        self.links = Links(sockets)
        self.workspace = Workspace(memory, len(self.local), len(hosts))
        self._neighbours = [other for other in self.local if other != rank]
        self._other_leaders = [other for other in self.leaders if other != rank]

        self.round = 0
        """The number of the latest round that this member has entered."""
        self.completed = 0
        """The latest round that it has let its caller take for complete."""
        self.voted = False
        self.withdrawn = False
        self._all_voted = 0
        self._at_withdrawal: dict[str, int] = {}

    def is_intact(self) -> bool:
        return not self.withdrawn and self.completed == self.round and not self.links.any_hung_up()

    def arrive(self, digest: bytes) -> bool:
        """Returns whether all members have this digest, once all have arrived."""
        frame, links = _ARRIVED + digest, self.links
        links.send(self._neighbours, frame)
        agreed = links.receive(self._neighbours, len(frame)).count(frame) == len(self._neighbours)
        if len(self.hosts) == 1:
            return agreed
        if self.local_rank:
            return links.receive(self.local[:1], 1) == [_AGREED]
        links.send(self._other_leaders, frame if agreed else _MIXED + digest)
        agreed &= set(links.receive(self._other_leaders, len(frame))) == {frame}
        links.send(self._neighbours, _AGREED if agreed else _MIXED)
        return agreed

    def meet_locally(self) -> None:
        """After it, the host's members see what each has written into the workspace."""
        self.links.send(self._neighbours, _STEP)
        self._expect(self._neighbours, _STEP)

    def vote(self, result: Callable[[], Any]) -> None:
        self._prepare_vote(result)
        if len(self.hosts) == 1 or self.local_rank:
            voters = self._neighbours if len(self.hosts) == 1 else self.local[:1]
            self.links.send(voters, _VOTE)
            self._expect(voters, _VOTE)
        else:  # a leader votes for its host, and then answers it for all other hosts
            self._expect(self._neighbours, _VOTE)
            self.links.send(self._other_leaders, _VOTE)
            self._expect(self._other_leaders, _VOTE)
            if self._neighbours:
                self._check_withdrawals()
                self.links.send(self._neighbours, _VOTE)
        self._complete()

    def arrive_and_vote(self, digest: bytes, result: Callable[[], Any]) -> bool:
        """Both in one step, where all members share memory and have put their values there.

        If the digests differ, it returns False, and was no vote.
        """
        self._prepare_vote(result)
        if not self.arrive(digest):
            self.voted = False
            return False
        self._complete()
        return True

    def withdraw(self) -> int:
        """Returns the latest round that this member had all votes for. Any thread may call it.

        It sets its flag and then reads the round, while `_complete` does the opposite. So a round
        that returns is always in the answer. No lock is used, which an interrupt could leave held.
        """
        first, self.withdrawn = not self.withdrawn, True
        known = self._at_withdrawal.setdefault("round", self._all_voted)
        if first:
            self.links.hang_up(_WITHDRAWN if self.voted else b"")
        return known

    def _prepare_vote(self, result: Callable[[], Any]) -> None:
        self.result, self.voted = result, True
        if self.withdrawn:
            raise LinkBroken

    def _complete(self) -> None:
        self._check_withdrawals()
        self._all_voted = self.round
        if self.withdrawn:
            raise LinkBroken
        self.completed, self.voted = self.round, False

    def _check_withdrawals(self) -> None:
        """A vote may be stale: its sender may have timed out while this process was frozen."""
        if self.links.any_next_is(_WITHDRAWN):
            raise LinkBroken

    def _expect(self, ranks: Sequence[int], frame: bytes) -> None:
        if self.links.receive(ranks, 1).count(frame) != len(ranks):
            raise LinkBroken
