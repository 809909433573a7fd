"""Carries the debugger's prompts between tasks and the launcher."""

from tfcluster.agent.task_socket import Line
from tfcluster.protocol.messages import Resumed, Said, Stopped, Typed
from tfcluster.protocol.wire.channel import Channel


class Prompts:
    def __init__(self, launcher: Channel) -> None:
        self._launcher = launcher
        self._lines: dict[str, Line] = {}

    def on_message(self, line: Line, message: Stopped | Said | Resumed) -> None:
        if isinstance(message, Stopped):
            line.task, self._lines[message.stop] = message.task, line
        elif isinstance(message, Resumed):
            self._lines.pop(message.stop, None)
        self._launcher.send(message)

    def on_typed(self, typed: Typed) -> None:
        if line := self._lines.get(typed.stop):
            line.channel.send(typed)

    def on_hangup(self, line: Line) -> None:
        for stop in [stop for stop, own in self._lines.items() if own is line]:
            self.on_message(line, Resumed(line.task, stop, "died"))
