"""Records a whole process, and hands that on in chunks."""

import atexit
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tfcluster.tracing import spans
from tfcluster.tracing.events import TraceEvent
from tfcluster.tracing.steps import Steps
from tfcluster.tracing.tally import Tally

if TYPE_CHECKING:
    from tfcluster.tracing.profiler import Profile

PERIOD = 2.0
"""Seconds between chunks. The profiler's memory grows until it is read, and each read misses the
ops that are running just then."""

CHUNK_EVENTS = 20_000
"""Such a chunk takes under 1 MB."""

_MOST_QUEUED = 250_000
_POLL = 0.02  # how often to check whether the script has imported TensorFlow

_log = logging.getLogger("tfcluster")


class Recorder:
    """Records from now until `stop`, and neither imports nor starts TensorFlow.

    `deliver` gets a chunk for `Timeline.add` every PERIOD seconds, on a thread of the recorder,
    and the last one from `stop`. Give `steps_of`, this task's name, where the other tasks do not
    record: its steps then fetch the ops that they run there.
    """

    def __init__(
        self,
        deliver: Callable[[bytes], object],
        *,
        steps_of: str | None = None,
        limit: int = CHUNK_EVENTS,
    ) -> None:
        self._deliver, self._limit = deliver, limit
        self._steps = Steps(steps_of) if steps_of else None
        self._queue: deque[TraceEvent] = deque()
        self._dropped = self._skipped = 0
        self.tally = Tally(limit)
        """What goes into the next chunk. The profiler's lock guards it."""
        self._pid = os.getpid()
        self._stopped = threading.Event()
        self._flushing = threading.RLock()
        _profiler.join(self)
        spans.listeners.append(self)
        # A thread that is in TensorFlow while the interpreter exits can abort the process.
        atexit.register(self.stop)
        threading.Thread(target=self._run, name="tfcluster-trace", daemon=True).start()

    def flush(self) -> None:
        """Delivers what has been recorded so far."""
        with self._flushing:
            if not self._stopped.is_set():
                _profiler.collect()
                self._pack()

    def stop(self) -> None:
        """Delivers the rest. A second call, or one in a forked child, does nothing."""
        if os.getpid() != self._pid:
            return
        with self._flushing:
            if not self._stopped.is_set():
                self._stopped.set()
                atexit.unregister(self.stop)
                spans.listeners.remove(self)
                _profiler.collect(remove=self)
                self._pack()

    def on_event(self, event: TraceEvent) -> None:
        if len(self._queue) < _MOST_QUEUED:
            self._queue.append(event)
        else:
            self._dropped += 1

    def wants_step(self) -> bool:
        if self._steps is None:
            return False
        wanted = self._steps.may_ask()
        self._skipped += not wanted
        return wanted

    def on_step(self, stats: Any, start: int, end: int) -> None:
        for event in self._steps.events(stats, start, end) if self._steps else ():
            self.on_event(event)

    def _run(self) -> None:
        due = time.monotonic() + PERIOD
        try:
            while not self._stopped.wait(due - time.monotonic() if _profiler.tried else _POLL):
                if time.monotonic() >= due:
                    self.flush()
                    due = time.monotonic() + PERIOD
                elif not _profiler.tried:
                    _profiler.begin()
        except Exception as error:
            _log.warning("The trace ends here: %r", error)
            self._deliver = lambda _: None
            self.stop()

    def _pack(self) -> None:
        with _profiler.lock:
            tally, self.tally = self.tally, Tally(self._limit)
        for _ in range(len(self._queue)):
            tally.add(self._queue.popleft())
        missing = {
            "{} events came faster than they could be passed on, and are in no sum": self._dropped,
            "{} steps were not asked for their ops on other tasks, to stay fast": self._skipped,
        }
        self._dropped = self._skipped = 0
        tally.notes.update({("", text): count for text, count in missing.items() if count})
        if tally:
            self._deliver(tally.dump())


class _SharedProfiler:
    """Shares the one profiler that a process has among its recorders."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.tried = False
        """Whether a start was tried. Until then, recorders poll for TensorFlow's import."""
        self._recorders: list[Recorder] = []
        self._profile: Profile | None = None

    def join(self, recorder: Recorder) -> None:
        with self.lock:
            self.collect()  # so that the new recorder gets no earlier ops
            self._recorders.append(recorder)
            self.begin()

    def begin(self) -> None:
        with self.lock:
            if self._profile or not self._recorders or not _is_imported("tensorflow"):
                return
            from tfcluster.tracing import profiler

            if profiler.would_start_cuda():
                return
            self.tried = True
            try:
                self._profile = profiler.Profile()
            except profiler.Unavailable as error:
                _note_missing_ops(self._recorders, error)

    def collect(self, remove: Recorder | None = None) -> None:
        """Gives every recorder the ops so far, and restarts the profiler for all but `remove`."""
        with self.lock:
            profile, self._profile = self._profile, None
            recorders = self._recorders
            self._recorders = [each for each in recorders if each is not remove]
            if profile is None:
                self.begin()
                return
            from tfcluster.tracing import profiler

            try:
                try:
                    written = profile.finish()
                finally:  # restart before the slow parsing, so that few ops are missed
                    self.tried = False
                    self.begin()
                events = profile.read(written)
            except profiler.Unavailable as error:
                _note_missing_ops(recorders, error)
                return
            for recorder in recorders:
                recorder.tally.profiled.add("")
                for event in events:
                    recorder.tally.add(event)


def _note_missing_ops(recorders: list[Recorder], reason: Exception) -> None:
    for recorder in recorders:
        recorder.tally.notes["", f"TensorFlow's ops are missing, since {reason}"] += 1


def _is_imported(name: str) -> bool:
    """Whether an import of it has ended. One that is under way may still fail."""
    module = sys.modules.get(name)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def _reset_in_child() -> None:
    global _profiler
    _profiler = _SharedProfiler()


_profiler = _SharedProfiler()
os.register_at_fork(after_in_child=_reset_in_child)
