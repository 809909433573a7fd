"""The round of each collective, from the arrival to the vote.

Members whose digests differ exchange their signatures. If those do not fit together, the round
still completes, and its result on every member is the same error.
"""

from collections.abc import Iterator, Sequence
from typing import NoReturn

from tfcluster.collectives.exchange.communicator import Communicator
from tfcluster.collectives.exchange.gathering import gather_arrays, gather_signatures
from tfcluster.collectives.exchange.reducing import ReducePlan
from tfcluster.collectives.values.nesting import rebuild
from tfcluster.collectives.values.signature import Signature, find_mismatch, signature_of
from tfcluster.errors import GroupMismatch
from tfcluster.sync.values.arrays import Array

_SUBNORMAL = 5e-324


class Rounds:
    """In each method, `own` and `arrays` are this member's call and the leaves of its value."""

    def __init__(self, name: str, members: Sequence[str]) -> None:
        self._name, self._members = name, members

    def all_reduce(
        self, own: Signature, arrays: list[Array], plan: ReducePlan, communicator: Communicator
    ) -> None:
        # TensorFlow's threads flush tiny numbers to zero. Members that differ in that would get
        # different bits if each reduced the slots by itself.
        digest = own.digest + (b"1" if _SUBNORMAL * 2 else b"0")
        if plan.fits_slots(communicator):
            slots = plan.fill_slot(communicator, arrays)
            agreed = communicator.arrive_and_vote(
                digest, lambda: rebuild(own.tree, iter(plan.reduce_slots(slots)))
            )
            if agreed:
                return
        else:
            agreed = communicator.arrive(digest)
        if agreed or self._compare(own, communicator):
            results = plan.reduce_chunks(communicator, arrays)
            communicator.vote(lambda: rebuild(own.tree, iter(results)))

    def broadcast(
        self, own: Signature, arrays: list[Array], root: int, communicator: Communicator
    ) -> None:
        if signatures := self._arrive(own, communicator, root=root):
            sent = [signature_of(own.operation, None)] * len(signatures)
            sent[root] = source = signatures[root]
            leaves = gather_arrays(communicator, sent, arrays)[root]
            like = source if own.tree is None else own
            communicator.vote(lambda: rebuild(like.tree, _reordered(leaves, source, like)))

    def all_gather(self, own: Signature, arrays: list[Array], communicator: Communicator) -> None:
        if signatures := self._arrive(own, communicator, any_length=True):
            parts = [*zip(gather_arrays(communicator, signatures, arrays), signatures, strict=True)]
            communicator.vote(lambda: [rebuild(own.tree, _reordered(*part, own)) for part in parts])

    def _arrive(
        self, own: Signature, communicator: Communicator, root: int = -1, any_length: bool = False
    ) -> list[Signature]:
        if communicator.arrive(own.digest + b"-"):  # as long as an all-reduce's
            return [own] * len(self._members)
        return self._compare(own, communicator, root, any_length)

    def _compare(
        self, own: Signature, communicator: Communicator, root: int = -1, any_length: bool = False
    ) -> list[Signature]:
        """Every member's signature. It is empty if they do not fit, and the round is then over."""
        signatures = gather_signatures(communicator, own)
        signatures[communicator.rank] = own
        calls = dict(zip(self._members, signatures, strict=True))
        receivers = {*self._members} - {self._members[root]} if root >= 0 else set()
        if not (mismatch := find_mismatch(calls, any_length, may_pass_none=receivers)):
            return signatures

        def refuse() -> NoReturn:
            raise GroupMismatch(
                f'The members of group "{self._name}" disagree: {mismatch}. Make the same calls in '
                "the same order on every member, with values of one structure, shape and dtype."
            )

        communicator.vote(refuse)
        return []


def _reordered(leaves: list[Array], sent: Signature, like: Signature) -> Iterator[Array]:
    """The leaves of `sent` in the order of `like`, whose dicts may list their keys differently."""
    sources = dict(zip(like.order, sent.order, strict=True))
    return (leaves[sources[index]] for index in range(len(leaves)))
