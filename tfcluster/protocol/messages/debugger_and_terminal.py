"""Between a task in the debugger and the terminal that shows its prompt."""

from dataclasses import dataclass

from tfcluster.protocol.messages.message import Message


@dataclass
class DebuggerStopped(Message):
    """`stop` names this one stop. `reason` is "breakpoint", "exception" or "attached"."""

    task: str
    stop: str
    reason: str


@dataclass
class DebuggerOutput(Message):
    task: str
    stop: str
    asks: bool
    data: bytes


@dataclass
class DebuggerInput(Message):
    """A line, or nothing for the end of the input."""

    task: str
    stop: str
    data: bytes


@dataclass
class DebuggerResumed(Message):
    """`how` is "step", "armed" if it has breakpoints ahead, "free" or "died"."""

    task: str
    stop: str
    how: str
