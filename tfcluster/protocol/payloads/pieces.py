"""A pickle as a list of pieces, so that a large array is never held in one more whole copy."""

import io
import pickle
from typing import Any, cast

_PIECE = 1 << 20


class Pieces:
    """A file for a pickler to write to."""

    def __init__(self, copy: bool) -> None:
        self.pieces: list[bytes] = []
        self._copy = copy

    def write(self, data: bytes | bytearray | pickle.PickleBuffer) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        copy = self._copy and not isinstance(data, bytes)
        for start in range(0, len(view), _PIECE):
            piece = view[start : start + _PIECE]
            self.pieces.append(bytes(piece) if copy else cast(bytes, piece))


def unpack(pieces: list[bytes]) -> Any:
    """Empties the list as it goes."""
    if len(pieces) == 1:
        return pickle.loads(pieces.pop())
    return pickle.load(io.BufferedReader(_Reader(pieces)))


class _Reader(io.RawIOBase):
    def __init__(self, pieces: list[bytes]) -> None:
        pieces.reverse()
        self._pieces = pieces
        self._current = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._current and self._pieces:
            self._current = memoryview(self._pieces.pop())
        size = min(len(buffer), len(self._current))
        buffer[:size], self._current = self._current[:size], self._current[size:]
        return size
