"""Gives every member the arrays of all. A broadcast is that, with arrays from only one."""

import itertools
from collections.abc import Sequence

import numpy as np

from tfcluster.collectives.exchange import between_hosts
from tfcluster.collectives.exchange.communicator import Communicator
from tfcluster.collectives.exchange.results import new_result, padded
from tfcluster.collectives.values.concatenation import Concatenation
from tfcluster.collectives.values.signature import Signature, decode_signature
from tfcluster.sync.values.arrays import Array


def gather_signatures(communicator: Communicator, own: Signature) -> list[Signature]:
    text = np.frombuffer(own.encode(), np.uint8)
    length = np.array([len(text)], np.int64).view(np.uint8)
    lengths = _gather_bytes(communicator, [length], [len(length)] * communicator.size)
    texts = _gather_bytes(communicator, [text], [int(each.view(np.int64)[0]) for each in lengths])
    return [decode_signature(each.tobytes()) for each in texts]


def gather_arrays(
    communicator: Communicator, signatures: Sequence[Signature], arrays: Sequence[Array]
) -> list[list[Array]]:
    """The leaves of each member's signature. `arrays` are this member's."""
    pieces = []
    for index in signatures[communicator.rank].order:
        data = arrays[index].view(np.uint8)
        pieces += [data, np.zeros(padded(len(data)) - len(data), np.uint8)]
    sizes = [sum(map(padded, _leaf_bytes(signature))) for signature in signatures]
    return list(map(_leaves_in, _gather_bytes(communicator, pieces, sizes), signatures))


def _leaf_bytes(signature: Signature) -> list[int]:
    pairs = zip(signature.sizes, signature.leaves, strict=True)
    return [size * leaf.dtype.itemsize for size, leaf in pairs]


def _leaves_in(data: Array, signature: Signature) -> list[Array]:
    found, start, sizes = {}, 0, _leaf_bytes(signature)
    for index in signature.order:
        leaf = signature.leaves[index]
        found[index] = data[start : start + sizes[index]].view(leaf.dtype).reshape(leaf.shape)
        start += padded(sizes[index])
    return [found[index] for index in range(len(found))]


def _gather_bytes(
    communicator: Communicator, pieces: Sequence[Array], sizes: Sequence[int]
) -> list[Array]:
    """`sizes` and the result are in rank order. In memory, each host's members lie together."""
    hosts, workspace = communicator.hosts, communicator.workspace
    ranks = list(itertools.chain(*hosts))
    *offsets, total = 0, *itertools.accumulate(sizes[rank] for rank in ranks)
    starts = dict(zip(ranks, offsets, strict=True))
    host_starts = [*(starts[leader] for leader in communicator.leaders), total]
    own, own_start = Concatenation(pieces), starts[communicator.rank]
    is_shared, out = len(communicator.local) > 1, new_result(total)
    for start in range(0, total, workspace.chunk_bytes):
        target = out[start : start + workspace.chunk_bytes]
        chunk = workspace.next_result(len(target)) if is_shared else target
        first, last = max(own_start - start, 0), max(own_start + own.size - start, 0)
        own.read(start + first - own_start, chunk[first:last])
        communicator.meet_locally()
        if len(hosts) > 1:
            if not communicator.local_rank:
                blocks = between_hosts.cut(chunk, [max(at - start, 0) for at in host_starts])
                between_hosts.all_gather(communicator, blocks)
            communicator.meet_locally()
        if is_shared:
            target[:] = chunk
    return [out[starts[rank] : starts[rank] + size] for rank, size in enumerate(sizes)]
