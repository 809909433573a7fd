"""What the launcher knows of each task, and of how the run came out."""

import signal
from dataclasses import dataclass, field
from typing import Literal

from tfcluster.peers import PeerState

Status = Literal["succeeded", "failed", "timed_out", "interrupted"]


@dataclass
class Attempt:
    """One life of a task."""

    running: bool = False
    """From the order to start until its main process has ended."""
    cleared: bool = True
    """No process of it is left."""
    ready: bool = False
    pid: int | None = None
    code: int | None = None
    """As subprocess gives it: -n for signal n."""
    traceback: str = ""
    failed_at: float | None = None
    ended_by: Literal["launcher", "user"] | None = None
    forced: bool = False
    """It outlasted its grace, and got KILL."""
    restart_due: bool = False

    @property
    def exit_code(self) -> int | None:
        """As a shell gives it."""
        if self.traceback and (self.code is None or (self.code < 0 and self.ended_by)):
            return 1  # what it was about to exit with
        return 128 - self.code if self.code is not None and self.code < 0 else self.code

    @property
    def signal_name(self) -> str | None:
        return signal_name(-self.code) if self.code is not None and self.code < 0 else None

    @property
    def fate(self) -> str:
        """How it ended, to follow the task's name."""
        if self.traceback:
            return f"raised {exception_line(self.traceback)}"
        if self.signal_name:
            return f"was killed by {self.signal_name}"
        return f"exited with code {self.code}"


@dataclass
class TaskRecord:
    name: str
    resident: bool
    waited_for: bool
    restarts_left: int
    starts: int = 0
    now: Attempt = field(default_factory=Attempt)
    peer: PeerState = field(default_factory=PeerState)

    @property
    def restarts(self) -> int:
        return max(0, self.starts - 1)

    @property
    def done(self) -> bool:
        return self.now.code == 0 and self.now.failed_at is None and not self.now.restart_due


@dataclass(frozen=True)
class Outcome:
    status: Status
    exit_code: int
    cause: str | None = None
    headline: str = ""
    """What happened, unless it is the failure of `cause`."""
    stacks: dict[str, str] = field(default_factory=dict)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def exception_line(traceback: str) -> str:
    """The exception's type and the start of its message: the first line after the last frame."""
    lines = traceback.rpartition("Traceback (most recent call last):\n")[2].splitlines()
    line = next((line for line in lines if line[:1].strip()), lines[0] if lines else "")
    kind, colon, message = line.strip(" |").partition(":")
    line = f"{kind.rpartition('.')[2]}{colon}{message}".rstrip(": ")
    return line if len(line) <= 200 else line[:197] + "..."
