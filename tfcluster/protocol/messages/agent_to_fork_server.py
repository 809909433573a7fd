"""What an agent asks of a fork server, which answers with `Ready`, `Started` and `Exited`."""

from dataclasses import dataclass
from typing import Any

from tfcluster.protocol.messages.message import Message


@dataclass
class Fork(Message):
    """Comes after a descriptor for the task's output."""

    task: str
    workdir: str
    env: dict[str, str]
    server: bool
    preload: dict[str, Any] | None
