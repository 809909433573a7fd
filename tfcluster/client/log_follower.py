"""Prints tasks' logs as they grow. They come from the files, so a slow reader loses nothing."""

import contextlib
import os
import sys
from typing import IO

from tfcluster.client.control import ControlClient, last_run
from tfcluster.errors import SpecError
from tfcluster.launcher.output.lines import LineBuffer, clean

_CHUNK = 1 << 16
_START_PAUSE_MS = 100


class LogFollower:
    """One task's log is passed on as it is. With several, each line gets its task's name."""

    def __init__(self, paths: dict[str, str]) -> None:
        self._paths = paths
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
                    write_out(data)
                if len(data) < _CHUNK:
                    break

    def close(self) -> None:
        for file in self._files.values():
            file.close()
        for task, buffer in self._lines.items():
            self._show(task, buffer.flush())

    def _show(self, task: str, text: str) -> None:
        lines = clean(text).split("\n")[:-1]
        write_out("".join(f"{task:{self._width}} | {line}\n" for line in lines).encode())


def write_out(data: bytes) -> None:
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except BrokenPipeError:  # as under `| head`
        os._exit(0)


def paths_once_started(control: ControlClient, task: str) -> dict[str, str]:
    while not (about := control.ask("describe", task))["cluster"]:
        control.connection.wait(_START_PAUSE_MS)  # the launcher's own deadline ends this
    return dict(about["logs"])


def paths_of_last_run(name: str, wanted: str) -> dict[str, str]:
    folder = last_run(name)
    files = [path.stem.rpartition("-") for path in folder.glob("logs/*-*.log")] if folder else []
    tasks = sorted((job, int(index)) for job, _, index in files if index.isdecimal())
    paths = {
        f"{job}:{index}": f"{folder}/logs/{job}-{index}.log"
        for job, index in tasks
        if wanted in ("", job, f"{job}:{index}")
    }
    if tasks and not paths:
        raise SpecError(f'{folder} has no log of "{wanted}". A task is named like "worker:0".')
    return paths
