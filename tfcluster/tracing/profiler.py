"""The part of tracing that calls TensorFlow. Whoever imports this imports TensorFlow."""

import os
import secrets
import time
from typing import Any

import tensorflow as tf

from tfcluster.tracing import spans
from tfcluster.tracing.events import TraceEvent
from tfcluster.tracing.xplanes import events_in


class Unavailable(Exception):
    """The text says why no ops can be recorded."""


class Profile:
    """Every op of this process from now until `finish`. A process has one at a time."""

    def __init__(self) -> None:
        # A file system in this process's memory, so that a kill leaves no file.
        self._folder = f"ram://tfcluster-{secrets.token_hex(8)}"
        self._began = time.time_ns()
        try:
            tf.profiler.experimental.start(self._folder)
        except tf.errors.OpError:
            raise Unavailable("another profiler was running") from None

    def finish(self) -> bytes:
        try:
            tf.profiler.experimental.stop()
            (path,) = tf.io.gfile.glob(f"{self._folder}/plugins/profile/*/*.xplane.pb")
            with tf.io.gfile.GFile(path, "rb") as file:
                written: bytes = file.read()
            tf.io.gfile.rmtree(self._folder)
        except (tf.errors.OpError, ValueError) as error:
            raise Unavailable(f"the profile was lost to {type(error).__name__}") from None
        return written

    def read(self, written: bytes) -> list[TraceEvent]:
        try:
            # The format of the profiler's files is public, but where its parser lies is not.
            from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace
        except ImportError:
            raise Unavailable(f"TensorFlow {tf.__version__} has no parser for them") from None
        return list(events_in(XSpace.FromString(written), self._began))


def would_start_cuda() -> bool:
    """The profiler starts CUDA, after which a script can neither choose its GPUs nor fork."""
    if not os.path.exists("/dev/nvidiactl") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    with os.scandir("/proc/self/fd") as descriptors:
        return not any(os.path.realpath(fd).startswith("/dev/nvidia") for fd in descriptors)


def run_reporting(
    run: Any, listeners: list[spans.Listener], fetches: Any, feeds: Any, options: Any = None
) -> Any:
    """Calls a session's `run` so that the listeners learn what the step did on every task."""
    asking, metadata = tf.compat.v1.RunOptions(), tf.compat.v1.RunMetadata()
    if options is not None:
        asking.CopyFrom(options)
    asking.trace_level = asking.FULL_TRACE  # across servers, the lower levels report nothing
    start = time.time_ns()
    result = run(fetches, feeds, asking, metadata)
    end = time.time_ns()
    for listener in listeners:
        listener.on_step(metadata.step_stats, start, end)
    return result


class TracedSession(tf.compat.v1.Session):  # type: ignore[misc]
    """Its steps report to `task.trace`, unless the caller wants their metadata itself."""

    def run(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        if spans.listeners and run_metadata is None and (listeners := spans.step_listeners()):
            return run_reporting(super().run, listeners, fetches, feed_dict, options)
        return super().run(fetches, feed_dict, options, run_metadata)
