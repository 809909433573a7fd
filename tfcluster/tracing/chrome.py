"""The Trace Event Format, which Perfetto and chrome://tracing read."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tfcluster.names import index_of, job_of
from tfcluster.tracing.events import FUNCTION, OF_TENSORFLOW, TraceEvent

LAST_LINE = '"otherData":'
"""How a file's last line starts. What follows it can thus be read without parsing the events."""


def lines(events: list[TraceEvent], other_data: Mapping[str, Any]) -> Iterator[str]:
    """A process for each task, and a thread for each row of a lane. Time 0 is the first event."""
    yield '{"displayTimeUnit":"ms","traceEvents":['
    for number, record in enumerate(_records(events)):
        yield ("," if number else "") + "\n" + json.dumps(record, separators=(",", ":"))
    yield f"\n],\n{LAST_LINE}{json.dumps(other_data)}}}\n"


def _records(events: list[TraceEvent]) -> Iterator[dict[str, Any]]:
    zero = min((event.start for event in events), default=0)
    tasks: dict[str, dict[tuple[bool, str], list[TraceEvent]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for event in events:
        tasks[event.task][event.kind in OF_TENSORFLOW, event.lane].append(event)
    tid = len(tasks)  # viewers take a thread whose number is a process's for its main thread
    for pid, task in enumerate(sorted(tasks, key=_place), 1):
        yield from _label("process", task, pid, {"pid": pid})
        for (tensorflow, lane), held in sorted(tasks[task].items()):
            title = lane if tensorflow else f"tfcluster {lane}"
            for number, row in enumerate(_rows(held), 1):
                tid += 1
                where = {"pid": pid, "tid": tid}
                yield from _label("thread", f"{title} #{number}".removesuffix(" #1"), tid, where)
                for event in row:
                    yield _slice(event, zero) | where


def _place(task: str) -> tuple[str, int]:
    return (job_of(task), index_of(task)) if task.rpartition(":")[2].isdecimal() else (task, 0)


def _label(what: str, name: str, place: int, where: dict[str, int]) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": f"{what}_name", "args": {"name": name}, **where}
    yield {"ph": "M", "name": f"{what}_sort_index", "args": {"sort_index": place}, **where}


def _slice(event: TraceEvent, zero: int) -> dict[str, Any]:
    return {
        "ph": "X",
        "cat": event.kind,
        "name": event.name if event.kind in OF_TENSORFLOW else f"{event.kind} {event.name}",
        "ts": (event.start - zero) / 1000,
        "dur": event.duration / 1000,
        **({"args": {"detail": event.detail}} if event.detail else {}),
    }


def _rows(events: Iterable[TraceEvent]) -> list[list[TraceEvent]]:
    """Viewers discard events that overlap in part, and show those that overlap in full as calls.

    So what ran side by side gets rows of its own, and only a thread's own calls may nest.
    """
    rows: list[tuple[list[TraceEvent], list[int]]] = []
    for event in sorted(events, key=lambda event: (event.start, -event.duration)):
        end = event.start + event.duration
        nests = event.kind == FUNCTION or event.kind not in OF_TENSORFLOW
        for row, open_until in rows:
            while open_until and open_until[-1] < event.start:
                open_until.pop()
            if not open_until or (nests and end <= open_until[-1]):
                row.append(event)
                open_until.append(end)
                break
        else:
            rows.append(([event], [end]))
    return [row for row, _ in rows]
