"""`tfcluster debug`."""

import click

from tfcluster.cli import completion
from tfcluster.errors import ClusterTimeout, LaunchError, TFClusterError

_BREAK_TIMEOUT = 20.0
_LOG_INTERVAL = 0.1


@click.command()
@click.argument("name", shell_complete=completion.clusters)
@click.argument("task", shell_complete=completion.tasks)
@click.option(
    "--wait", is_flag=True, help="Do not break in: show the task's output, and take its prompts."
)
def debug(name: str, task: str, wait: bool) -> None:
    """Break into pdb in a task. `c`, `q` or Ctrl-D lets it go on."""
    from tfcluster.client.control import ControlClient
    from tfcluster.client.log_follower import LogFollower, write_out
    from tfcluster.launcher.inspection.terminal import Terminal
    from tfcluster.protocol import messages as m
    from tfcluster.protocol.wire.channel import Channel
    from tfcluster.system.event_loop import EventLoop

    loop, problems = EventLoop(), list[TFClusterError]()
    follower = LogFollower({})

    def fail(error: TFClusterError) -> None:
        problems.append(error)
        loop.stop()

    def follow() -> None:
        follower.catch_up()
        loop.later(_LOG_INTERVAL, follow)

    def on_message(message: m.Message) -> None:
        nonlocal follower
        follower.catch_up()
        terminal.show(message)
        match message:
            case m.ControlResponse() if wait:
                deadline.cancel()
                follower = LogFollower(message.values["logs"])
                follow()
            case m.DebuggerStopped():
                deadline.cancel()
            case m.Refused():
                fail(LaunchError(message.reason))
            case m.DebuggerResumed(how="armed") if not wait:
                click.echo(f"tfcluster: {task} runs until its next breakpoint. Ctrl-C leaves.")
            case m.DebuggerResumed(how="died") | m.Exited() if not wait:
                click.echo(f"tfcluster: {task} has ended.")
                loop.stop()
            case m.DebuggerResumed(how="free") if not wait:
                loop.stop()

    no_answer = ClusterTimeout(
        f"{task} did not stop in {_BREAK_TIMEOUT:g} s, so native code holds its interpreter. "
        f"`tfcluster stacks {name} {task}` still works."
    )
    with ControlClient(name) as control:
        fd = control.connection.socket.fileno()
        channel = Channel(loop, fd, fd, on_message, loop.stop)
        terminal = Terminal(loop, lambda text: write_out(text.encode()), channel.send)
        deadline = loop.later(_BREAK_TIMEOUT, lambda: fail(no_answer))
        channel.send(m.ControlRequest("window" if wait else "debug", task))
        loop.run()
    follower.close()
    if problems:
        raise problems[0]


COMMANDS = [debug]
