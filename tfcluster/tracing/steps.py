"""The ops that a session's steps ran on other tasks, which report them if a step asks."""

import re
import time
from collections.abc import Iterator
from typing import Any

from tfcluster.names import RELAY_JOB, task_name
from tfcluster.tracing.events import (
    BLOCKED,
    OP,
    TRANSFER,
    TraceEvent,
    is_transfer,
    lane_of,
    plain_op,
)

FREE_STEPS = 1000
STEPS_PER_SECOND = 20
"""The rate after the first FREE_STEPS. A step that reports takes several times as long, and makes
its server log four lines."""

_DEVICE = re.compile(r"/job:([^/]+)/replica:\d+/task:(\d+)/device:(\w+:\d+)")
_TYPE = re.compile(r" = (\w+)\(")
_IDLE = {"NoOp", "Const", "Identity", "Switch", "Merge", "Placeholder"}
_BLOCKING = ("MutexLock", "QueueDequeue", "QueueEnqueue", "AccumulatorTake", "IteratorGetNext")


class Steps:
    """Limits how many steps ask for a report, and turns the reports into events."""

    def __init__(self, task: str) -> None:
        self._task = task
        self._began = time.monotonic()
        self._asked = 0
        self._offsets: dict[str, tuple[int, int]] = {}

    def may_ask(self) -> bool:
        allowed = self._asked < FREE_STEPS + (time.monotonic() - self._began) * STEPS_PER_SECOND
        self._asked += allowed
        return allowed

    def events(self, stats: Any, start: int, end: int) -> Iterator[TraceEvent]:
        """From the StepStats of a call that lasted from `start` to `end`, on this host's clock."""
        for device in stats.dev_stats:
            if not (match := _DEVICE.match(device.device)):
                continue
            task = task_name(match[1], int(match[2]))
            found = [event for node in device.node_stats for event in _read(node, match[3])]
            if task == self._task or task.startswith(RELAY_JOB):  # the profiler has the rest
                yield from (event for event in found if event.name == "RecvTensor")
            elif found:
                offset = self._offset(task, found, start, end)
                for event in found:
                    yield event._replace(start=event.start - offset, task=task, indirect=True)

    def _offset(self, task: str, events: list[TraceEvent], start: int, end: int) -> int:
        """The least difference of the clocks that puts every op within the call that ran it."""
        least = max(event.start + event.duration for event in events) - end
        most = min(event.start for event in events) - start
        low, high = self._offsets.get(task, (least, most))
        low, high = max(low, least), min(high, most)
        if low > high:  # a clock has drifted, or was set
            low, high = least, most
        self._offsets[task] = low, high
        return min(max(0, low), high)


def _read(node: Any, device: str) -> Iterator[TraceEvent]:
    match = _TYPE.search(node.timeline_label)
    op, detail = (match[1], node.node_name) if match else (node.node_name, node.timeline_label)
    if op not in _IDLE:
        kind = TRANSFER if is_transfer(op) else BLOCKED if op.startswith(_BLOCKING) else OP
        start = node.all_start_nanos or node.all_start_micros * 1000
        duration = node.all_end_rel_nanos or node.all_end_rel_micros * 1000
        yield TraceEvent(duration, start, lane_of(device, kind), kind, plain_op(op), detail)
