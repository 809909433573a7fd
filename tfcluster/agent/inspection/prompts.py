"""Carries the debugger's prompts between tasks and the launcher."""

from tfcluster.agent.task_socket import TaskConnection
from tfcluster.protocol.messages import (
    DebuggerInput,
    DebuggerOutput,
    DebuggerResumed,
    DebuggerStopped,
)
from tfcluster.protocol.wire.channel import Channel


class PromptRelay:
    def __init__(self, launcher: Channel) -> None:
        self._launcher = launcher
        self._lines: dict[str, TaskConnection] = {}

    def on_message(
        self, line: TaskConnection, message: DebuggerStopped | DebuggerOutput | DebuggerResumed
    ) -> None:
        if isinstance(message, DebuggerStopped):
            line.task, self._lines[message.stop] = message.task, line
        elif isinstance(message, DebuggerResumed):
            self._lines.pop(message.stop, None)
        self._launcher.send(message)

    def on_typed(self, typed: DebuggerInput) -> None:
        if line := self._lines.get(typed.stop):
            line.channel.send(typed)

    def on_hangup(self, line: TaskConnection) -> None:
        for stop in [stop for stop, own in self._lines.items() if own is line]:
            self.on_message(line, DebuggerResumed(line.task, stop, "died"))
