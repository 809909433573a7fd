"""Between a task in the debugger and the terminal that shows its prompt."""

from dataclasses import dataclass

from tfcluster.protocol.messages.message import Message


@dataclass
class DebuggerStopped(Message):
    """`stop` is a random id of this stop. `reason` is "breakpoint", "exception" or "attached"."""

    task: str
    stop: str
    reason: str


@dataclass
class DebuggerOutput(Message):
    """What pdb printed. With `wants_input`, it now waits for a `DebuggerInput`."""

    task: str
    stop: str
    wants_input: bool
    data: bytes


@dataclass
class DebuggerInput(Message):
    """A line, or nothing for the end of the input."""

    task: str
    stop: str
    data: bytes


@dataclass
class DebuggerResumed(Message):
    """`how` is "step", "armed" (it runs with breakpoints set), "free" (without) or "died"."""

    task: str
    stop: str
    how: str
