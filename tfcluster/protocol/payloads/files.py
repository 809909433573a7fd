"""Copies a folder over a channel, in bounded memory and without holding up other messages."""

import os
import secrets
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from tfcluster.protocol.messages import Copied, File
from tfcluster.protocol.wire.channel import Channel
from tfcluster.system.event_loop import Callback, EventLoop

_PIECE = 1 << 19
_PIECES_AT_ONCE = 8
_LARGEST_BACKLOG = 1 << 21

Wanted = Callable[[Path], bool]


def send_folder(
    loop: EventLoop, channel: Channel, folder: Path, wanted: Wanted, then: Callback = lambda: None
) -> None:
    """Sends `File`s and then `Copied`. A folder that is not `wanted` is left out whole."""
    pieces = _pieces(folder, folder, wanted)

    def send_some() -> None:
        try:
            sent = 0
            while channel.backlog < _LARGEST_BACKLOG and sent < _PIECES_AT_ONCE * _PIECE:
                channel.send(piece := next(pieces))
                sent += max(len(piece.data), _PIECE // 16)
        except StopIteration:
            channel.send(Copied(""))
        except OSError as error:
            channel.send(Copied(f"{error.filename} cannot be read: {error.strerror}"))
        else:
            if not channel.closed:
                loop.later(0.002, send_some)
            return
        then()

    send_some()


def _pieces(root: Path, folder: Path, wanted: Wanted) -> Iterator[File]:
    for path in filter(wanted, sorted(folder.iterdir())):
        name, mode = str(path.relative_to(root)), path.lstat().st_mode
        if stat.S_ISLNK(mode):
            yield File(name, mode, True, os.fsencode(os.readlink(path)))
        elif stat.S_ISDIR(mode):
            yield File(name, mode, True, b"")
            yield from _pieces(root, path, wanted)
        elif stat.S_ISREG(mode):
            with path.open("rb") as file:
                while len(data := file.read(_PIECE)) == _PIECE:
                    yield File(name, mode, False, data)
                yield File(name, mode, True, data)


class Receiver:
    """A file appears whole or not at all, since hosts that share a disk write the same ones."""

    def __init__(self, folder: Path, empty_folders: bool = True) -> None:
        self.folder = folder
        self.files: list[Path] = []
        self.problem = ""
        self._empty_folders = empty_folders
        self._partial: Path | None = None
        self._file: IO[bytes] | None = None

    def take(self, piece: File) -> None:
        path = self.folder / piece.path
        try:
            if not self.problem:
                self._write(path, piece)
        except OSError as error:
            self.problem = f"{path} cannot be written: {error.strerror}"
            self.close()

    def close(self) -> None:
        """Removes a file that has not arrived in full."""
        if self._file:
            self._file.close()
        if self._partial:
            self._partial.unlink(missing_ok=True)
        self._file = self._partial = None

    def _write(self, path: Path, piece: File) -> None:
        if stat.S_ISDIR(piece.mode):
            if self._empty_folders:
                path.mkdir(parents=True, exist_ok=True)
            return
        if not self._partial:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._partial = path.with_name(f".tfcluster-{secrets.token_hex(6)}")
        if stat.S_ISLNK(piece.mode):
            self._partial.symlink_to(os.fsdecode(piece.data))
        else:
            if not self._file:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                self._file = os.fdopen(os.open(self._partial, flags, piece.mode & 0o777), "wb", 0)
            rest = memoryview(piece.data)
            while rest:
                rest = rest[self._file.write(rest) :]
        if piece.last:
            self._partial.replace(path)
            self.files.append(path)
            self.close()
