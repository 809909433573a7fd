"""Reads a trace file as a viewer does, and refuses what a viewer would drop."""

import json
from collections import defaultdict
from typing import NamedTuple


class Slice(NamedTuple):
    task: str
    lane: str
    name: str
    start: float
    end: float
    detail: str


def read_trace(path):
    """Times are microseconds."""
    records = json.loads(path.read_text())["traceEvents"]
    titles = {
        (record["pid"], record.get("tid")): record["args"]["name"]
        for record in records
        if record["ph"] == "M" and record["name"].endswith("_name")
    }
    rows = defaultdict(list)
    for record in records:
        if record["ph"] == "X":
            pid, tid, start = record["pid"], record["tid"], record["ts"]
            lane = titles[pid, tid].partition(" #")[0]
            end, detail = round(start + record["dur"], 3), record.get("args", {}).get("detail", "")
            rows[tid].append(Slice(titles[pid, None], lane, record["name"], start, end, detail))
    for row in rows.values():
        _check_nesting(row)
    return sorted((each for row in rows.values() for each in row), key=lambda each: each.start)


def named(slices, name, task=None):
    return [each for each in slices if each.name == name and task in (None, each.task)]


def table(summary, title):
    """The rows under a heading, as lists of words."""
    (section,) = [part for part in summary.split("\n\n") if part.startswith(title)]
    return [line.split() for line in section.splitlines()[1:] if line.startswith("  ")]


def _check_nesting(row):
    around = []
    for each in sorted(row, key=lambda each: (each.start, -each.end)):
        assert 0 <= each.start <= each.end
        around = [outer for outer in around if outer.end > each.start]
        assert all(each.end <= outer.end for outer in around), f"{each} overlaps {around}"
        around.append(each)
