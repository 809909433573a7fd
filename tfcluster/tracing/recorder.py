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
"""The profiler's memory grows until it is read, and an op that is running just then is missed."""

CHUNK_EVENTS = 20_000
"""Such a chunk takes under 1 MB."""

_MOST_UNREAD = 250_000
_GLANCE = 0.02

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
        self._unread: deque[TraceEvent] = deque()
        self._unheard = self._unasked = 0
        self.tally = Tally(limit)
        """What goes into the next chunk. The profiler's lock guards it."""
        self._pid = os.getpid()
        self._stopped = threading.Event()
        self._flushing = threading.RLock()
        _ops.join(self)
        spans.listeners.append(self)
        # A thread that is in TensorFlow while the interpreter exits can abort the process.
        atexit.register(self.stop)
        threading.Thread(target=self._run, name="tfcluster-trace", daemon=True).start()

    def flush(self) -> None:
        """Delivers what has been recorded so far."""
        with self._flushing:
            if not self._stopped.is_set():
                _ops.collect()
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
                _ops.collect(leaver=self)
                self._pack()

    def hear(self, event: TraceEvent) -> None:
        if len(self._unread) < _MOST_UNREAD:
            self._unread.append(event)
        else:
            self._unheard += 1

    def wants_step(self) -> bool:
        if self._steps is None:
            return False
        wanted = self._steps.may_ask()
        self._unasked += not wanted
        return wanted

    def hear_step(self, stats: Any, start: int, end: int) -> None:
        for event in self._steps.events(stats, start, end) if self._steps else ():
            self.hear(event)

    def _run(self) -> None:
        due = time.monotonic() + PERIOD
        try:
            while not self._stopped.wait(due - time.monotonic() if _ops.tried else _GLANCE):
                if time.monotonic() >= due:
                    self.flush()
                    due = time.monotonic() + PERIOD
                elif not _ops.tried:
                    _ops.begin()
        except Exception as error:
            _log.warning("The trace ends here: %r", error)
            self._deliver = lambda _: None
            self.stop()

    def _pack(self) -> None:
        with _ops.lock:
            tally, self.tally = self.tally, Tally(self._limit)
        for _ in range(len(self._unread)):
            tally.add(self._unread.popleft())
        missing = {
            "{} events came faster than they could be passed on, and are in no sum": self._unheard,
            "{} steps were not asked for their ops on other tasks, to stay fast": self._unasked,
        }
        self._unheard = self._unasked = 0
        tally.notes.update({("", text): count for text, count in missing.items() if count})
        if tally:
            self._deliver(tally.dump())


class _Ops:
    """Shares the one profiler that a process has among its recorders."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.tried = False
        self._recorders: list[Recorder] = []
        self._profile: Profile | None = None

    def join(self, recorder: Recorder) -> None:
        with self.lock:
            self.collect()  # what came before is not for this one
            self._recorders.append(recorder)
            self.begin()

    def begin(self) -> None:
        with self.lock:
            if self._profile or not self._recorders or not _is_imported("tensorflow"):
                return
            from tfcluster.tracing import profiler

            if profiler.would_wake_gpu():
                return
            self.tried = True
            try:
                self._profile = profiler.Profile()
            except profiler.Unavailable as error:
                _excuse(self._recorders, error)

    def collect(self, leaver: Recorder | None = None) -> None:
        with self.lock:
            profile, self._profile = self._profile, None
            recorders = self._recorders
            self._recorders = [each for each in recorders if each is not leaver]
            if profile is None:
                self.begin()
                return
            from tfcluster.tracing import profiler

            try:
                try:
                    written = profile.finish()
                finally:  # before the slow part, so that the gap is short
                    self.tried = False
                    self.begin()
                events = profile.read(written)
            except profiler.Unavailable as error:
                _excuse(recorders, error)
                return
            for recorder in recorders:
                recorder.tally.profiled.add("")
                for event in events:
                    recorder.tally.add(event)


def _excuse(recorders: list[Recorder], reason: Exception) -> None:
    for recorder in recorders:
        recorder.tally.notes["", f"TensorFlow's ops are missing, since {reason}"] += 1


def _is_imported(name: str) -> bool:
    """Whether an import of it has ended. One that is under way may still fail."""
    module = sys.modules.get(name)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def _forget() -> None:
    global _ops
    _ops = _Ops()


_ops = _Ops()
os.register_at_fork(after_in_child=_forget)
