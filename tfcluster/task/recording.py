"""Under `run --trace`, sends this process's timeline to the launcher as it goes."""

import os

from tfcluster.protocol.messages import TraceChunk
from tfcluster.protocol.wire.blocking_channel import BlockingChannel
from tfcluster.tracing.recorder import Recorder

_recorders: list[Recorder] = []


def start() -> None:
    task = os.environ["TFCLUSTER_TASK"]
    agent = BlockingChannel.to_agent(os.environ["TFCLUSTER_AGENT"])
    _recorders.append(Recorder(lambda chunk: agent.send(TraceChunk(task, chunk))))


def stop() -> None:
    """For a process that ends without running its exit hooks."""
    while _recorders:
        _recorders.pop().stop()
