"""`run --trace`: joins the tasks' timelines, and writes them out however the run ends."""

from functools import partial
from pathlib import Path

from tfcluster.errors import SpecError
from tfcluster.launcher.policy import events as e
from tfcluster.launcher.run import Run
from tfcluster.protocol.messages import Exited, TraceChunk
from tfcluster.tracing.timeline import Timeline, check_destination


def collect(run: Run, timeline: Timeline) -> None:
    """Adds what the tasks send, which they do if TFCLUSTER_TRACE is set for them."""

    def observe(event: e.Event | e.Conclude) -> None:
        match event:
            case TraceChunk():
                offset = run.fleet.clock_offset(run.fleet.placement[event.task])
                timeline.add(event.task, event.data, offset)
            case Exited() if event.code < 0:
                timeline.note(event.task, "its last seconds are missing: a signal ended it")

    run.observers.append(observe)


class Tracer:
    def __init__(self, path: Path) -> None:
        """Raises SpecError now, rather than after the run, if the file cannot be written."""
        check_destination(path)
        self.failed = False
        self._path, self._timeline = path, Timeline()

    def follow(self, run: Run) -> None:
        collect(run, self._timeline)
        run.observers.append(partial(self._on_event, run))

    def _on_event(self, run: Run, event: e.Event | e.Conclude) -> None:
        if isinstance(event, e.Begin):
            run.cleanup.callback(self._write, run)

    def _write(self, run: Run) -> None:
        try:
            self._timeline.write(self._path)
            where = f"The trace is in {self._path}. Open it in Perfetto or chrome://tracing."
        except SpecError as error:
            self.failed, where = True, str(error)
        run.console.say(f"{where}\n{self._timeline.summary()}", alarming=self.failed)
