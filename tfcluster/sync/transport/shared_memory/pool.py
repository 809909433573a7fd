"""The segments that the first ps of a host leases out."""

import os
import resource
import secrets
import time

_IDLE_FOR = 30.0
_DESCRIPTOR_SHARE = 24  # a segment takes six descriptors, and gRPC must never run out


class Segment:
    def __init__(self, size: int) -> None:
        self.id, self.size = secrets.token_hex(8), size
        self.idle_since = 0.0
        self.memory = os.memfd_create("tfcluster-window")
        try:
            os.ftruncate(self.memory, size)
            # Whoever maps the segment watches `lifetime`, which closes once it is retired.
            self.lifetime, self._alive = os.pipe()
        except OSError:
            os.close(self.memory)
            raise

    def retire(self) -> None:
        for fd in (self.memory, self.lifetime, self._alive):
            os.close(fd)


class SegmentPool:
    def __init__(self) -> None:
        self._idle: list[Segment] = []
        self._leased = 0
        self._limit = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTOR_SHARE, 1024)

    @property
    def has_idle(self) -> bool:
        return bool(self._idle)

    def lease(self, nbytes: int) -> Segment:
        """Raises OSError if there can be no more."""
        # Pages that are never touched cost nothing, and few sizes make for more reuse.
        size = 1 << (nbytes - 1).bit_length()
        segment = next((each for each in reversed(self._idle) if each.size == size), None)
        if segment:
            self._idle.remove(segment)
        else:
            if self._idle and self._leased + len(self._idle) >= self._limit:
                self._free(self._idle[0])
            if self._leased >= self._limit:
                raise OSError("too many segments are in use")
            segment = Segment(size)
        self._leased += 1
        return segment

    def take_back(self, segment: Segment, reusable: bool) -> None:
        self._leased -= 1
        if reusable:
            segment.idle_since = time.monotonic()
            self._idle.append(segment)
        else:
            segment.retire()

    def trim(self) -> None:
        while self._idle and time.monotonic() > self._idle[0].idle_since + _IDLE_FOR:
            self._free(self._idle[0])

    def _free(self, segment: Segment) -> None:
        self._idle.remove(segment)
        os.ftruncate(segment.memory, 0)  # now, though an idle task may keep its mapping for long
        segment.retire()
