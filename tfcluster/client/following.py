"""Reads tasks' logs as they grow. They are read from the files, so a slow reader loses nothing."""

import contextlib
from collections.abc import Callable
from typing import IO

from tfcluster.launcher.lines import LineBuffer, clean

_CHUNK = 1 << 16


class Follower:
    """One task's log is passed on as it is. Several are cut into lines under their names."""

    def __init__(self, paths: dict[str, str], write: Callable[[bytes], object]) -> None:
        self._paths, self._write = paths, write
        self._files: dict[str, IO[bytes]] = {}
        self._lines = {task: LineBuffer() for task in paths} if len(paths) > 1 else {}
        self._width = max(map(len, paths), default=0)

    def catch_up(self) -> None:
        for task, path in self._paths.items():
            if task not in self._files:
                with contextlib.suppress(OSError):  # it has not started yet
                    self._files[task] = open(path, "rb", buffering=0)  # noqa: SIM115
            while task in self._files and (data := self._files[task].read(_CHUNK)):
                if self._lines:
                    self._show(task, self._lines[task].feed(data))
                else:
                    self._write(data)
                if len(data) < _CHUNK:
                    break

    def close(self) -> None:
        for file in self._files.values():
            file.close()
        for task, buffer in self._lines.items():
            self._show(task, buffer.flush())

    def _show(self, task: str, text: str) -> None:
        lines = clean(text).split("\n")[:-1]
        self._write("".join(f"{task:{self._width}} | {line}\n" for line in lines).encode())
