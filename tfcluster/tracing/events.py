"""The one kind of record that a trace is made of."""

import re
from typing import NamedTuple

OP, TRANSFER, BLOCKED, FUNCTION = "op", "transfer", "blocked", "function"
"""The kinds of TensorFlow's events. A blocked op is one that waits, as for a queue or a mutex."""

OF_TENSORFLOW = (OP, TRANSFER, BLOCKED, FUNCTION)

_ONE_DNN = re.compile("^_Mkl(Native)?")


class TraceEvent(NamedTuple):
    """Times are nanoseconds on the wall clock of the task that recorded it."""

    duration: int
    start: int
    lane: str
    kind: str
    name: str
    detail: str = ""
    task: str = ""
    """Where it happened. While a task records, its own events leave this empty."""
    indirect: bool = False
    """Recorded by the task whose step ran it. It is dropped if `task` recorded its own ops."""
    members: tuple[str, ...] | None = None
    """For a wait that ends when the last of a group arrives. Empty if the group is not known."""
    blamed: tuple[str, ...] = ()
    """For a wait whose cause is known: the tasks that it was for."""


def lane_of(device: str, kind: str) -> str:
    return device if kind == OP else f"{device} {'waits' if kind == BLOCKED else 'transfers'}"


def plain_op(op: str) -> str:
    """oneDNN's kernels go by the names of the ops that they stand for."""
    return _ONE_DNN.sub("", op)


def is_transfer(op: str) -> bool:
    return op.startswith(("_Send", "_Recv", "_HostSend", "_HostRecv", "Collective", "RecvTensor"))
