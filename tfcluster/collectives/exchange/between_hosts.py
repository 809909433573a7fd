"""What the hosts' leaders do with a chunk, over TCP.

An all-reduce cuts it into a block for each host. Each host reduces its own block, and then sends
that to all. With H hosts, each sends 2 (H - 1) / H times the chunk. Small blocks go straight to
where they are needed, in one hop for each half. Large ones go round a ring, in H - 1 hops, so that
many senders never crowd one receiver.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from tfcluster.collectives.exchange.communicator import Communicator
from tfcluster.collectives.values.reduction import Reduction
from tfcluster.sync.values.arrays import Array

RING_BYTES = 1 << 18


def all_reduce(
    communicator: Communicator, reduction: Reduction, partial: Array, scratch: Array, out: Array
) -> None:
    """`partial` is this host's part of the result, and `scratch` has the same size and dtype."""
    count = len(communicator.hosts)
    bounds = [len(out) * host // count for host in range(count + 1)]
    if reduction.wire:
        rounded, narrow = partial.astype(reduction.wire), np.empty(len(out), reduction.wire)
        # Not round the ring, where a sum would be rounded again at each hop.
        total = _reduce_directly(
            communicator, reduction, cut(rounded, bounds), cut(scratch, bounds)
        )
        reduction.finish(total, cut(narrow, bounds)[communicator.host])
        all_gather(communicator, cut(narrow, bounds))
        out[:] = narrow
        return
    reduce = _reduce_directly if partial.nbytes < RING_BYTES else _reduce_round_the_ring
    results = cut(out, bounds)
    total = reduce(communicator, reduction, cut(partial, bounds), cut(scratch, bounds))
    reduction.finish(total, results[communicator.host])
    all_gather(communicator, results)


def all_gather(communicator: Communicator, blocks: Sequence[Array]) -> None:
    """Each host has filled its own block, and gets all the others."""
    here, leaders, count = communicator.host, communicator.leaders, len(blocks)
    if sum(block.nbytes for block in blocks) < RING_BYTES:
        incoming = {leaders[host]: blocks[host] for host in range(count) if host != here}
        communicator.links.exchange(dict.fromkeys(incoming, blocks[here]), incoming)
        return
    following, previous = leaders[(here + 1) % count], leaders[here - 1]
    for step in range(count - 1):
        communicator.links.exchange(
            {following: blocks[here - step]}, {previous: blocks[here - step - 1]}
        )


def cut(array: Array, bounds: Sequence[int]) -> list[Array]:
    return [array[start:stop] for start, stop in itertools.pairwise(bounds)]


def _reduce_directly(
    communicator: Communicator, reduction: Reduction, blocks: list[Array], spare: list[Array]
) -> Array:
    here, leaders = communicator.host, communicator.leaders
    others = [host for host in range(len(blocks)) if host != here]
    parts = [blocks[here] if host == here else blocks[here].copy() for host in range(len(blocks))]
    communicator.links.exchange(
        {leaders[host]: blocks[host] for host in others},
        {leaders[host]: parts[host] for host in others},
    )
    reduction.combine([part.astype(reduction.wide, copy=False) for part in parts], spare[here])
    return spare[here]


def _reduce_round_the_ring(
    communicator: Communicator, reduction: Reduction, blocks: list[Array], spare: list[Array]
) -> Array:
    here, leaders, count = communicator.host, communicator.leaders, len(blocks)
    following, previous = leaders[(here + 1) % count], leaders[here - 1]
    total = blocks[here - 1]
    for step in range(count - 1):
        index = (here - step - 2) % count
        communicator.links.exchange({following: total}, {previous: spare[index]})
        total = spare[index]
        reduction.combine([total, blocks[index]], total)
    return total
