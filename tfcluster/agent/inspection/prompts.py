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
        self._connections: dict[str, TaskConnection] = {}  # by the id of the stop

    def on_message(
        self,
        connection: TaskConnection,
        message: DebuggerStopped | DebuggerOutput | DebuggerResumed,
    ) -> None:
        if isinstance(message, DebuggerStopped):
            connection.task, self._connections[message.stop] = message.task, connection
        elif isinstance(message, DebuggerResumed):
            self._connections.pop(message.stop, None)
        self._launcher.send(message)

    def on_input(self, message: DebuggerInput) -> None:
        if connection := self._connections.get(message.stop):
            connection.channel.send(message)

    def on_disconnect(self, connection: TaskConnection) -> None:
        for stop in [stop for stop, own in self._connections.items() if own is connection]:
            self.on_message(connection, DebuggerResumed(connection.task, stop, "died"))
