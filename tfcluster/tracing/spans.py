"""Where tfcluster's own code reports what it does. With tracing off, it costs one `if`."""

import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

from tfcluster.tracing.events import TraceEvent


class Listener(Protocol):
    def on_event(self, event: TraceEvent) -> None:
        """Called on any thread. It must not block."""

    def wants_step(self) -> bool:
        """Whether the next step of a session should report the ops that it runs on other tasks."""

    def on_step(self, stats: Any, start: int, end: int) -> None:
        """Takes the StepStats of a step, and when the call began and returned."""


listeners: list[Listener] = []

_OFF = nullcontext()
_this_thread = threading.local()

os.register_at_fork(after_in_child=listeners.clear)  # a child has no thread to drain them


def lane() -> str:
    """The name of this thread, or of the one that it acts for."""
    return getattr(_this_thread, "lane", "") or threading.current_thread().name


def act_for(lane: str) -> None:
    _this_thread.lane = lane


def record(
    kind: str,
    name: str,
    start: int,
    detail: str = "",
    members: tuple[str, ...] | None = None,
    blamed: Iterable[str] = (),
) -> None:
    """Reports what this thread has done from `start`, a `time.time_ns()`, until now."""
    if listeners:
        duration, own = max(time.time_ns() - start, 0), lane()
        event = TraceEvent(
            duration, start, own, kind, name, detail, "", False, members, tuple(blamed)
        )
        for listener in tuple(listeners):
            listener.on_event(event)


def span(kind: str, name: str, detail: str = "") -> AbstractContextManager[None]:
    return _span(kind, name, detail) if listeners else _OFF


@contextmanager
def _span(kind: str, name: str, detail: str) -> Iterator[None]:
    start = time.time_ns()
    try:
        yield
    except BaseException as error:
        detail = f"{detail} raised {type(error).__name__}".lstrip()
        raise
    finally:
        record(kind, name, start, detail)


def step_listeners() -> list[Listener]:
    return [listener for listener in tuple(listeners) if listener.wants_step()]
