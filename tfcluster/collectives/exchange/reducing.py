"""An all-reduce: within each host through its workspace, and then among the hosts.

A small value on one host takes one step. Each member puts it into its slot and arrives, and then
reduces all slots by itself. Any other value goes chunk by chunk: each member reduces its share of
the host's chunks, the leaders reduce across hosts, and all copy the result out. Either way the
order of the additions depends only on where the members are.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfcluster.collectives.exchange import between_hosts
from tfcluster.collectives.exchange.communicator import Communicator
from tfcluster.collectives.exchange.results import new_result, padded
from tfcluster.collectives.values.concatenation import Concatenation
from tfcluster.collectives.values.reduction import Reduction, result_dtype
from tfcluster.collectives.values.signature import Signature
from tfcluster.sync.values.arrays import Array


class _Bucket(NamedTuple):
    """The leaves with one dtype of result, which are reduced as one array."""

    reduction: Reduction
    places: dict[int, slice]
    """Of each leaf, by its index."""
    size: int
    offset: int
    """In a slot, and in the result."""


class ReducePlan:
    """How to reduce the values of one signature. Raises TypeError if the op does not fit them."""

    def __init__(self, signature: Signature, op: str, members: int, compresses: bool) -> None:
        by_dtype: dict[np.dtype[np.generic], list[int]] = {}
        for index in signature.order:
            by_dtype.setdefault(result_dtype(op, signature.leaves[index].dtype), []).append(index)
        self._buckets: list[_Bucket] = []
        self._shapes = [leaf.shape for leaf in signature.leaves]
        self._slot_bytes = 0
        for dtype, indices in by_dtype.items():
            reduction, places, size = Reduction(op, dtype, members, compresses), {}, 0
            for index in indices:
                places[index] = slice(size, size := size + signature.sizes[index])
            self._buckets.append(_Bucket(reduction, places, size, self._slot_bytes))
            self._slot_bytes += padded(size * reduction.wide.itemsize)

    def fits_slots(self, communicator: Communicator) -> bool:
        shares_memory = len(communicator.local) == communicator.size > 1
        return shares_memory and self._slot_bytes <= communicator.workspace.slot_bytes

    def fill_slot(self, communicator: Communicator, arrays: Sequence[Array]) -> list[Array]:
        """Returns all members' slots for each bucket."""
        filled = []
        for reduction, places, size, offset in self._buckets:
            slots = communicator.workspace.slots(communicator.round, offset, size, reduction.wide)
            for index, place in places.items():
                slots[communicator.rank, place] = arrays[index]
            filled.append(slots)
        return filled

    def reduce_slots(self, filled: Sequence[Array]) -> list[Array]:
        results = []
        with np.errstate(all="ignore"):  # as an error, an overflow would part the members
            for (reduction, _, size, _), slots in zip(self._buckets, filled, strict=True):
                total = np.empty(size, reduction.wide)
                reduction.combine(list(slots), total)
                is_wider = reduction.wide != reduction.dtype
                results.append(np.empty(size, reduction.dtype) if is_wider else total)
                reduction.finish(total, results[-1])
        return self._split(results)

    def reduce_chunks(self, communicator: Communicator, arrays: Sequence[Array]) -> list[Array]:
        sizes = [bucket.size * bucket.reduction.dtype.itemsize for bucket in self._buckets]
        memory, results = new_result(sum(map(padded, sizes))), []
        with np.errstate(all="ignore"):
            for (reduction, places, size, _), nbytes in zip(self._buckets, sizes, strict=True):
                out, memory = memory[:nbytes].view(reduction.dtype), memory[padded(nbytes) :]
                values = Concatenation([arrays[index] for index in places])
                step = communicator.workspace.chunk_bytes // reduction.wide.itemsize
                reduce = _reduce_together if len(communicator.local) > 1 else _reduce_alone
                for start in range(0, size, step):
                    reduce(communicator, reduction, values, start, out[start : start + step])
                results.append(out)
        return self._split(results)

    def _split(self, results: list[Array]) -> list[Array]:
        if len(self._shapes) == 1:
            return [results[0].reshape(self._shapes[0])]
        pairs = zip(self._buckets, results, strict=True)
        found = {i: out[place] for bucket, out in pairs for i, place in bucket.places.items()}
        return [found[index].reshape(shape) for index, shape in enumerate(self._shapes)]


plan_reduction = functools.lru_cache(maxsize=256)(ReducePlan)


def _reduce_alone(
    communicator: Communicator, reduction: Reduction, values: Concatenation, start: int, out: Array
) -> None:
    """For the only member on its host."""
    workspace, count = communicator.workspace, len(out)
    own = values.view(start, workspace.inputs(count, reduction.wide)[0])
    if len(communicator.hosts) == 1:
        reduction.finish(own, out)
    else:
        scratch = workspace.result(0, count, reduction.wide)
        between_hosts.all_reduce(communicator, reduction, own, scratch, out)


def _reduce_together(
    communicator: Communicator, reduction: Reduction, values: Concatenation, start: int, out: Array
) -> None:
    workspace, count, me = communicator.workspace, len(out), communicator.local_rank
    inputs = workspace.inputs(count, reduction.wide)
    partial = workspace.result(0, count, reduction.wide)
    result = workspace.result(1, count, reduction.dtype)
    first, last = count * me // len(inputs), count * (me + 1) // len(inputs)
    values.read(start, inputs[me, :first])
    values.read(start + last, inputs[me, last:])
    communicator.meet_locally()

    parts = list(inputs[:, first:last])
    parts[me] = values.view(start + first, parts[me])
    if len(communicator.hosts) == 1:
        share = result[first:last]
        total = share if reduction.wide == reduction.dtype else partial[first:last]
        reduction.combine(parts, total)
        reduction.finish(total, share)
    else:
        reduction.combine(parts, partial[first:last])
        communicator.meet_locally()
        if not me:
            between_hosts.all_reduce(communicator, reduction, partial, inputs[0], result)
    communicator.meet_locally()
    out[:] = result
