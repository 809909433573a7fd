"""Holds any number of events in bounded memory. Dumped, it is a chunk that another can absorb."""

import json
import zlib
from array import array
from collections import Counter
from operator import itemgetter

from tfcluster.tracing.events import TraceEvent

FORMAT = 1

OTHERS = "(others)"
_MOST_NAMES = 5_000
_LONGEST_TEXT = 200
_WAITS_PER_EVENT = 3  # a wait takes 16 bytes, and an event some 250
_WAITS_PER_GROUP = 20  # what a task's first wait in a group costs besides

Total = tuple[str, bool, str, str]
"""The `task`, `indirect`, `kind` and `name` that a sum's events have in common."""

WaitGroup = tuple[str, tuple[str, ...]]
"""What a group waits at, and its members."""


class Tally:
    """Keeps the `limit` longest events, so that the whole time stays covered. Sums count all."""

    def __init__(self, limit: int) -> None:
        self.totals: dict[Total, list[int]] = {}
        """How often, and for how long."""
        self.group_waits: dict[WaitGroup, dict[str, array[int]]] = {}
        """For each task, the start and the end of each of its waits."""
        self.blames: Counter[tuple[str, str]] = Counter()
        """The time that was spent waiting for a task, and at what."""
        self.notes: Counter[tuple[str, str]] = Counter()
        """What is missing from a task's record. The count fills the text's `{}`, if it has one."""
        self.profiled: set[str] = set()
        """The tasks that recorded their own ops."""
        self.dropped = 0
        self.longest_dropped = 0
        self._limit = limit
        self._events: list[TraceEvent] = []
        self._wait_capacity = limit * _WAITS_PER_EVENT

    def __bool__(self) -> bool:
        return bool(self.totals or self.notes or self.profiled)

    @property
    def events(self) -> list[TraceEvent]:
        self._drop_shortest(self._limit)
        return self._events

    def add(self, event: TraceEvent) -> None:
        duration, start, lane, kind, name, detail, task, indirect, members, blamed = event
        name = name[:_LONGEST_TEXT]
        self._count((task, indirect, kind, name), 1, duration)
        if members is not None:
            self._add_waits((f"{kind} {name}", members), task, [start, start + duration])
        for culprit in blamed:
            self._blame(culprit, f"{kind} {name}", duration // len(blamed))
        detail = detail[:_LONGEST_TEXT]
        self._events.append(TraceEvent(duration, start, lane, kind, name, detail, task, indirect))
        self._drop_shortest(self._limit * 5 // 4)

    def dump(self) -> bytes:
        document = {
            "format": FORMAT,
            "events": [event[:8] for event in self.events],
            "totals": [[*key, *sums] for key, sums in self.totals.items()],
            "meetings": [
                [what, members, task, times.tolist()]
                for (what, members), tasks in self.group_waits.items()
                for task, times in tasks.items()
            ],
            "blames": [[*key, time] for key, time in self.blames.items()],
            "notes": [[*key, count] for key, count in self.notes.items()],
            "profiled": sorted(self.profiled),
            "dropped": [self.dropped, self.longest_dropped],
        }
        return zlib.compress(json.dumps(document, separators=(",", ":")).encode(), 1)

    def absorb(self, chunk: bytes, own: str, shift: int) -> None:
        """Adds a chunk of the task `own`, moved by `shift` ns. Raises ValueError if unreadable."""
        try:
            document = json.loads(zlib.decompress(chunk))
        except zlib.error as error:
            raise ValueError(str(error)) from None
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f"it is not of format {FORMAT}")
        intern = {"": ""}.setdefault  # the parser makes a new string for each mention
        for duration, start, *texts, task, indirect in document["events"]:
            lane, kind, name, detail, task = (intern(text, text) for text in (*texts, task or own))
            self._events.append(
                TraceEvent(duration, start + shift, lane, kind, name, detail, task, indirect)
            )
        self._drop_shortest(self._limit * 5 // 4)
        for task, indirect, kind, name, count, time in document["totals"]:
            self._count((task or own, indirect, kind, name), count, time)
        for what, members, task, times in document["meetings"]:
            group = tuple(intern(member, member) for member in members)
            self._add_waits((what, group), task or own, [time + shift for time in times])
        for culprit, what, time in document["blames"]:
            self._blame(culprit, what, time)
        for task, text, count in document["notes"]:
            self.notes[task or own, text] += count
        self.profiled.update(task or own for task in document["profiled"])
        self._drop(*document["dropped"])

    def _count(self, key: Total, count: int, time: int) -> None:
        if key not in self.totals and len(self.totals) >= _MOST_NAMES:
            key = (*key[:3], OTHERS)
        sums = self.totals.setdefault(key, [0, 0])
        sums[0] += count
        sums[1] += time

    def _blame(self, culprit: str, what: str, time: int) -> None:
        full = (culprit, what) not in self.blames and len(self.blames) >= _MOST_NAMES
        self.blames[culprit, OTHERS if full else what] += time

    def _add_waits(self, group: WaitGroup, task: str, times: list[int]) -> None:
        if self._wait_capacity <= 0:
            self.notes[task, "{} late waits are left out of who waited for whom"] += len(times) // 2
            return
        tasks = self.group_waits.setdefault(group, {})
        self._wait_capacity -= len(times) // 2 + (0 if task in tasks else _WAITS_PER_GROUP)
        tasks.setdefault(task, array("q")).extend(times)

    def _drop_shortest(self, above: int) -> None:
        if len(self._events) > above:
            self._events.sort(key=itemgetter(0), reverse=True)
            self._drop(len(self._events) - self._limit, self._events[self._limit].duration)
            del self._events[self._limit :]

    def _drop(self, count: int, longest: int) -> None:
        self.dropped += count
        self.longest_dropped = max(self.longest_dropped, longest)
