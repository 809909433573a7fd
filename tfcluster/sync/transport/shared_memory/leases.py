"""A task's side of shared memory: it leases segments, maps them, and copies in and out."""

import contextlib
import hashlib
import logging
import math
import mmap
import os
import select
import socket
import threading
import weakref
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tfcluster.sync.operations.call_threads import CallThreadPool
from tfcluster.sync.rpc.link import ServerLink
from tfcluster.sync.transport import recycling
from tfcluster.sync.transport.copying import copy_all
from tfcluster.sync.transport.shared_memory import wire
from tfcluster.sync.values.arrays import Array
from tfcluster.sync.values.layout import ALIGNMENT, Layout
from tfcluster.system.linux import LINUX

_TIMEOUT = 5.0  # after this the task turns to gRPC, whose error names a frozen ps
_MAX_LENT = 8  # each array that is backed by a segment costs descriptors here and on the ps

_log = logging.getLogger("tfcluster")
_lent: "set[Lease]" = set()


class Geometry:
    """Where a variable's blocks lie in a segment. Variables of one shape and dtype share it."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.offsets: list[int] = []
        self.nbytes, self.is_plain = 0, True
        """Whether the blocks lie just as the elements of the whole array do."""
        for block in layout.blocks:
            offset = -(-self.nbytes // ALIGNMENT) * ALIGNMENT
            unbroken = len(block.columns) == layout.matrix[1] or layout.matrix[0] == 1
            self.is_plain &= unbroken and offset == self.nbytes
            self.offsets.append(offset)
            self.nbytes = offset + math.prod(block.shape) * layout.dtype.itemsize

    @cached_property
    def key(self) -> str:
        places = [(block.server, block.shape) for block in self.layout.blocks]
        return hashlib.blake2b(repr((self.layout.dtype.name, places)).encode()).hexdigest()


class _Mapping:
    """A segment as mapped here. `lifetime` becomes readable when the segment is retired."""

    def __init__(self, segment: str, memory: int, lifetime: int) -> None:
        self.segment = segment
        self.memory = mmap.mmap(memory, 0)
        self.lifetime = os.dup(lifetime)
        self.handles: dict[str, list[list[bytes]]] = {}
        """For each geometry that is attached, the views on each server."""
        weakref.finalize(self, os.close, self.lifetime).atexit = False


class Lease:
    """One segment, for this task alone. It is given back if the `with` block ends well."""

    def __init__(self, connection: socket.socket, mapping: _Mapping, geometry: Geometry) -> None:
        self.views = mapping.handles[geometry.key]
        self._connection, self._memory, self._geometry = connection, mapping.memory, geometry
        self._reusable = True
        self.array: weakref.ref[Array] | None = None
        """The array that a read returned, if that is this segment's memory."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            self.close()
        elif self not in _lent:
            self._give_back()

    def fill(self, threads: CallThreadPool, matrix: Array) -> None:
        copy_all(threads, self._pair_with(matrix))

    def take_array(self, threads: CallThreadPool) -> Array | None:
        """What the segment holds, or None after `close`.

        If it can, the segment is that array, and the lease lasts until the array is gone.
        """
        layout = self._geometry.layout
        if not self._reusable:
            return None
        if not self._geometry.is_plain or len(_lent) >= _MAX_LENT:
            out = recycling.empty(layout.matrix, layout.dtype)
            copy_all(threads, [(own, part) for part, own in self._pair_with(out)])
            return out
        # Every view of this array keeps it alive, since numpy makes it their base.
        array: Array = np.frombuffer(self._memory, np.uint8, layout.nbytes)
        self.array = weakref.ref(array)
        _lent.add(self)
        weakref.finalize(array, self._give_back).atexit = False
        return array.view(layout.dtype).reshape(layout.matrix)

    def backs(self, array: Array, geometry: Geometry) -> bool:
        start = np.frombuffer(self._memory, np.uint8, 1).ctypes.data
        same = geometry is self._geometry and array.ctypes.data == start
        return same and array.flags.c_contiguous

    def _pair_with(self, matrix: Array) -> list[tuple[Array, Array]]:
        """Each part of the segment, with the part of `matrix` that belongs there."""
        layout = self._geometry.layout
        if self._geometry.is_plain:
            return [(np.ndarray(layout.matrix, layout.dtype, self._memory), matrix)]
        return [
            (np.ndarray(block.shape, layout.dtype, self._memory, offset), matrix[block.where])
            for block, offset in zip(layout.blocks, self._geometry.offsets, strict=True)
        ]

    def _give_back(self) -> None:
        """Takes no lock, since the garbage collector may call it anywhere."""
        if self._reusable:
            with contextlib.suppress(OSError):
                wire.send(self._connection, {"done": True})
        self.close()

    def forbid_reuse(self) -> None:
        """Nobody will use the segment after this lease, which goes on."""
        self._reusable = False

    def close(self) -> None:
        """Ends the lease so that nobody will use the segment again."""
        self._reusable = False
        _lent.discard(self)
        self._connection.close()


def lease_behind(array: Array, geometry: Geometry) -> Lease | None:
    """The lease whose segment is this very array, as a read of that geometry returned it."""
    return next((lease for lease in list(_lent) if lease.backs(array, geometry)), None)


def _before_fork() -> None:
    # The child has the arrays too, and nobody can tell when it is done with them.
    for lease in list(_lent):
        lease.forbid_reuse()


os.register_at_fork(before=_before_fork)


class SharedMemory:
    """One client's access to the ps tasks' segments."""

    def __init__(self, links: Sequence[ServerLink], enabled: bool) -> None:
        self._links = links
        self._enabled = enabled and LINUX
        self._all_here = False
        self._mappings: dict[str, _Mapping] = {}
        self._lock = threading.Lock()

    def lease(self, geometry: Geometry, seconds: float) -> Lease | None:
        """None where shared memory cannot be had, now or at all."""
        if not self._enabled:
            return None
        for lease in list(_lent):
            if lease.array and lease.array() is None:  # an interrupt cut its finalizer short
                lease.close()
        timeout = min(max(seconds, 0.1), _TIMEOUT)
        with contextlib.ExitStack() as on_failure, contextlib.suppress(OSError):
            if not self._all_here:
                for link in self._links[1:]:
                    wire.connect(link.address, timeout).close()
                self._all_here = True
            connection = on_failure.enter_context(wire.connect(self._links[0].address, timeout))
            wire.send(connection, {"lease": geometry.nbytes})
            answer, descriptors = wire.receive(connection)
            try:
                if len(descriptors) < 2:
                    return None
                mapping = self._map(answer["segment"], *descriptors)
                if geometry.key not in mapping.handles:
                    self._attach(mapping, descriptors, geometry, timeout)
            finally:
                for fd in descriptors:
                    os.close(fd)
            on_failure.pop_all()
            return Lease(connection, mapping, geometry)
        return None

    def _map(self, segment: str, memory: int, lifetime: int) -> _Mapping:
        """Mappings are kept, since touching a new one costs more than the copy itself."""
        with self._lock:
            poller = select.poll()
            for mapping in self._mappings.values():
                poller.register(mapping.lifetime, select.POLLIN)
            retired = dict(poller.poll(0))
            self._mappings = {
                id: m for id, m in self._mappings.items() if m.lifetime not in retired
            }
            if segment not in self._mappings:
                self._mappings[segment] = _Mapping(segment, memory, lifetime)
            return self._mappings[segment]

    def _attach(
        self, mapping: _Mapping, descriptors: list[int], geometry: Geometry, timeout: float
    ) -> None:
        handles: list[list[bytes]] = [[] for _ in self._links]
        layout = geometry.layout
        for block, offset in zip(layout.blocks, geometry.offsets, strict=True):
            link = self._links[block.server]
            name = f"{mapping.segment} {offset} {block.shape} {layout.dtype.name}".encode()
            handle = link.handle("view/" + hashlib.blake2b(name, digest_size=13).hexdigest())
            request = {"attach": mapping.segment, "handle": handle.hex(), "offset": offset}
            request |= {"shape": block.shape, "dtype": layout.dtype.name}
            with wire.connect(link.address, timeout) as connection:
                wire.send(connection, request, descriptors)
                answer, _ = wire.receive(connection)
            if "refused" in answer:
                self._enabled = False
                _log.warning(
                    "%s cannot share memory (%s), so tensors go over gRPC.",
                    *(link.name, answer["refused"]),
                )
            if "attached" not in answer:
                raise ConnectionError
            handles[block.server].append(handle)
        mapping.handles[geometry.key] = handles
