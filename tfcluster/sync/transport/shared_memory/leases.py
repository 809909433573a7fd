"""A task's use of windows."""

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

_TIMEOUT = 5.0  # for a ps that is frozen, which gRPC will then put a name to
_MOST_LENT = 8  # each array that is backed by a window costs descriptors here and on the ps

_log = logging.getLogger("tfcluster")
_lent: "set[Lease]" = set()


class Geometry:
    """Where a variable's blocks lie in a window. Variables of one shape and dtype share it."""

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
    def __init__(self, window: str, memory: int, life: int) -> None:
        self.window = window
        self.memory = mmap.mmap(memory, 0)
        self.life = os.dup(life)
        self.handles: dict[str, list[list[bytes]]] = {}
        """For each geometry that is attached, the views on each server."""
        weakref.finalize(self, os.close, self.life).atexit = False


class Lease:
    """One window, for this task alone. It is given back if the `with` block ends well."""

    def __init__(self, connection: socket.socket, mapping: _Mapping, geometry: Geometry) -> None:
        self.views = mapping.handles[geometry.key]
        self._connection, self._memory, self._geometry = connection, mapping.memory, geometry
        self._reusable = True
        self.array: weakref.ref[Array] | None = None
        """The array that it is lent to."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            self.close()
        elif self not in _lent:
            self._give_back()

    def fill(self, lines: CallThreadPool, matrix: Array) -> None:
        copy_all(lines, self._pair_with(matrix))

    def take_array(self, lines: CallThreadPool) -> Array | None:
        """What the window holds, or None after `close`.

        If it can, the window is that array, and the lease lasts until the array is gone.
        """
        layout = self._geometry.layout
        if not self._reusable:
            return None
        if not self._geometry.is_plain or len(_lent) >= _MOST_LENT:
            out = recycling.empty(layout.matrix, layout.dtype)
            copy_all(lines, [(own, part) for part, own in self._pair_with(out)])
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
        """Each part of the window, with the part of `matrix` that belongs there."""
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

    def spoil(self) -> None:
        """Nobody will use the window after this lease, which goes on."""
        self._reusable = False

    def close(self) -> None:
        """Ends the lease so that nobody will use the window again."""
        self._reusable = False
        _lent.discard(self)
        self._connection.close()


def lease_behind(array: Array, geometry: Geometry) -> Lease | None:
    """The lease whose window is this very array, as a read of that geometry returned it."""
    return next((lease for lease in list(_lent) if lease.backs(array, geometry)), None)


def _before_fork() -> None:
    # The child has the arrays too, and nobody can tell when it is done with them.
    for lease in list(_lent):
        lease.spoil()


os.register_at_fork(before=_before_fork)


class SharedMemory:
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
        patience = min(max(seconds, 0.1), _TIMEOUT)
        with contextlib.ExitStack() as on_failure, contextlib.suppress(OSError):
            if not self._all_here:
                for link in self._links[1:]:
                    wire.connect(link.address, patience).close()
                self._all_here = True
            connection = on_failure.enter_context(wire.connect(self._links[0].address, patience))
            wire.send(connection, {"lease": geometry.nbytes})
            answer, descriptors = wire.receive(connection)
            try:
                if len(descriptors) < 2:
                    return None
                mapping = self._map(answer["window"], *descriptors)
                if geometry.key not in mapping.handles:
                    self._attach(mapping, descriptors, geometry, patience)
            finally:
                for fd in descriptors:
                    os.close(fd)
            on_failure.pop_all()
            return Lease(connection, mapping, geometry)
        return None

    def _map(self, window: str, memory: int, life: int) -> _Mapping:
        """Mappings are kept, since touching a new one costs more than the copy itself."""
        with self._lock:
            poller = select.poll()
            for mapping in self._mappings.values():
                poller.register(mapping.life, select.POLLIN)
            retired = dict(poller.poll(0))
            self._mappings = {id: m for id, m in self._mappings.items() if m.life not in retired}
            if window not in self._mappings:
                self._mappings[window] = _Mapping(window, memory, life)
            return self._mappings[window]

    def _attach(
        self, mapping: _Mapping, descriptors: list[int], geometry: Geometry, patience: float
    ) -> None:
        handles: list[list[bytes]] = [[] for _ in self._links]
        layout = geometry.layout
        for block, offset in zip(layout.blocks, geometry.offsets, strict=True):
            link = self._links[block.server]
            name = f"{mapping.window} {offset} {block.shape} {layout.dtype.name}".encode()
            handle = link.handle("view/" + hashlib.blake2b(name, digest_size=13).hexdigest())
            request = {"attach": mapping.window, "handle": handle.hex(), "offset": offset}
            request |= {"shape": block.shape, "dtype": layout.dtype.name}
            with wire.connect(link.address, patience) as connection:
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
