"""`task.trace`: several tasks record into one file, with no launcher to collect for them.

Beside its events, the file keeps each task's part as a chunk. A task that is done:

1. locks the file, and reads the other tasks' parts;
2. adds its own, and replaces the file with the joined timeline in one rename;
3. prints the summary, if no other task is still recording.

A task that dies loses only its own part: the kernel drops its locks, and the rename is atomic.
"""

import base64
import fcntl
import hashlib
import json
import os
import struct
import sys
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from tfcluster.errors import ClusterTimeout, TFClusterError
from tfcluster.system.addresses import host_of, is_loopback
from tfcluster.system.linux import LINUX
from tfcluster.system.writing import writing
from tfcluster.tracing.chrome import LAST_LINE
from tfcluster.tracing.recorder import Recorder
from tfcluster.tracing.tally import FORMAT
from tfcluster.tracing.timeline import MOST_EVENTS, Destination, Timeline, check_destination

_FEWEST_EVENTS = 5_000
_POLL = 0.02


@contextmanager
def trace_into(
    path: Destination,
    task: str,
    cluster: Mapping[str, Sequence[str]],
    clock_offset: float | None,
    timeout: float,
) -> Iterator[None]:
    """`clock_offset` is None where nobody has measured it."""
    target = check_destination(path)
    # The evaluator is in no cluster but its own.
    addresses = sorted(at for job in cluster if job != "evaluator" for at in cluster[job])
    limit = max(MOST_EVENTS // max(len(addresses), 1), _FEWEST_EVENTS)
    own = Timeline(limit)
    hosts = {host_of(address) for address in addresses}
    if clock_offset is None and len(hosts) > 1 and not all(map(is_loopback, hosts)):
        own.note(task, "without the launcher, the clocks are only as close as the hosts keep them")

    def finish() -> None:
        recorder.stop()
        part = base64.b64encode(own.dump()).decode()
        run = hashlib.blake2b(repr(addresses).encode(), digest_size=8).hexdigest()
        with writing(path), _locked(target, task, timeout) as file:
            parts, whole = _parts_in(file, run) | {task: part}, Timeline()
            for name, each in parts.items():
                whole.add(name, base64.b64decode(each))
            last = active.leave()  # under the lock, so that the last to leave has all parts
            whole.write(target, {"run": run, "parts": parts})
        if last:
            print(f"{whole.summary()}\nWrote {path}", file=sys.stderr, flush=True)

    with ExitStack() as stack:
        active = _ActiveRecorders(target)
        stack.callback(active.close)
        recorder = Recorder(
            lambda chunk: own.add(task, chunk, clock_offset or 0.0), steps_of=task, limit=limit
        )
        try:
            yield
        except BaseException:
            try:
                finish()
            except TFClusterError as error:  # the block's own error is the one that matters
                print(error, file=sys.stderr, flush=True)
            raise
        finish()


@contextmanager
def _locked(target: Path, task: str, timeout: float) -> Iterator[BinaryIO]:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with target.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(_POLL)
                continue
            # The last holder may have replaced the file, and then we have locked the old one.
            if target.exists() and os.path.samestat(os.fstat(file.fileno()), target.stat()):
                yield file
                return
    raise ClusterTimeout(
        f"{task} waited {timeout:g} s to add its trace to {target}, which another process has "
        "locked. Check whether a task that writes it is frozen."
    )


def _parts_in(file: BinaryIO, run: str) -> dict[str, str]:
    """Nothing, unless tasks of this same cluster wrote the file."""
    file.seek(0)
    line = next((line for line in file if line.startswith(LAST_LINE.encode())), b"")
    try:
        about = json.loads(b"{" + line)["otherData"]
        return dict(about["parts"]) if (about["tfcluster"], about["run"]) == (FORMAT, run) else {}
    except (ValueError, KeyError, TypeError):
        return {}


class _ActiveRecorders:
    """Shows who still records, so that only the last one prints the summary.

    Each holds a shared lock on one byte of the folder, chosen by the file's name. That needs no
    extra file, and ends with its process. Without Linux, everyone seems to be the last.
    """

    def __init__(self, target: Path) -> None:
        self._byte = zlib.crc32(os.fsencode(target.name))
        self._folder: int | None = None
        try:
            if LINUX:
                self._folder = os.open(target.parent, os.O_RDONLY)
                self._lock_call(self._folder, fcntl.F_OFD_SETLK, fcntl.F_RDLCK)
        except OSError:
            self.close()

    def leave(self) -> bool:
        """Returns whether nobody else is left."""
        if self._folder is None:
            return True
        self._lock_call(self._folder, fcntl.F_OFD_SETLK, fcntl.F_UNLCK)
        return self._lock_call(self._folder, fcntl.F_OFD_GETLK, fcntl.F_WRLCK) == fcntl.F_UNLCK

    def close(self) -> None:
        if self._folder is not None:
            os.close(self._folder)
            self._folder = None

    def _lock_call(self, folder: int, command: int, kind: int) -> int:
        request = struct.pack("hhqqi4x", kind, os.SEEK_SET, self._byte, 1, 0)
        return int(struct.unpack_from("h", fcntl.fcntl(folder, command, request))[0])
