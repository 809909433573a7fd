"""From made-up events to a file and a summary. No TensorFlow, and no real clock."""

import json
import os
import random
import zlib
from types import SimpleNamespace

import pytest
from tracing.traces import named, read_trace, table

from tfcluster.errors import SpecError
from tfcluster.tracing.events import OP, TraceEvent
from tfcluster.tracing.steps import Steps
from tfcluster.tracing.tally import Tally
from tfcluster.tracing.timeline import Timeline

MS = 1_000_000
NOON = 1_900_000_000_000 * MS
TRIO = ("worker:0", "worker:1", "worker:2")


def op(name, start, duration, **more):
    return TraceEvent(duration * MS, NOON + start * MS, "CPU:0", OP, name, **more)


def wait(start, end, members=TRIO):
    return TraceEvent(
        (end - start) * MS, NOON + start * MS, "main", "barrier", "b", members=members
    )


def chunk(events, profiled=False):
    tally = Tally(10_000)
    tally.profiled.update([""] * profiled)
    for event in events:
        tally.add(event)
    return tally.dump()


def joined(events_by_task, **options):
    timeline = Timeline(**options)
    for task, events in events_by_task.items():
        timeline.add(task, chunk(events))
    return timeline


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def test_time_by_op_is_summed_over_tasks_and_sorted():
    timeline = joined(
        {
            "worker:0": [op("Add", 0, 1), op("MatMul", 1, 2)],
            "ps:0": [op("MatMul", 0, 3), op("MatMul", 3, 4)],
        }
    )
    assert table(timeline.summary(), "Time by op") == [
        ["MatMul", "9.00", "ms", "3", "ps:0"],
        ["Add", "1.00", "ms", "1", "worker:0"],
    ]


def test_the_last_to_arrive_is_charged_with_the_waits_of_the_others():
    timeline = joined(
        {
            "worker:0": [wait(-50, -49), wait(0, 31), wait(50, 51)],  # it began a round earlier
            "worker:1": [wait(30, 31), wait(40, 51)],
            "worker:2": [wait(20, 31), wait(50, 51)],
        }
    )
    rows = table(timeline.summary(), "The others waited for")
    assert rows[0] == ["worker:1", "40.00", "ms", "80%", "barrier", "b"]
    assert [row[1] for row in rows[1:]] == ["10.00"]


def test_a_member_that_did_not_record_is_still_found_out():
    timeline = joined({"worker:0": [wait(0, 100)], "worker:1": [wait(10, 100)]})
    (row,) = table(timeline.summary(), "The others waited for")
    assert row[:5] == ["worker:2", "(not", "traced)", "190.00", "ms"]


def test_clocks_are_aligned_in_the_picture_and_in_the_blame(path):
    timeline, pair = Timeline(), TRIO[:2]
    timeline.add("worker:0", chunk([wait(10, 11, pair)]))
    timeline.add("worker:1", chunk([wait(3_600_000, 3_600_011, pair)]), 3600.0)
    timeline.write(path)
    assert [(each.task, each.start, each.end) for each in read_trace(path)] == [
        ("worker:1", 0, 11_000),
        ("worker:0", 10_000, 11_000),
    ]
    assert table(timeline.summary(), "The others waited for")[0][:2] == ["worker:0", "10.00"]


@pytest.mark.parametrize("skew", [0, 3_600_000, -500])
def test_ops_that_a_step_reports_lie_within_the_step(skew):
    node = SimpleNamespace(
        node_name="add",
        timeline_label="add = AddV2(x, y)",
        all_start_nanos=NOON + (skew + 4) * MS,
        all_end_rel_nanos=2 * MS,
    )
    device = SimpleNamespace(device="/job:ps/replica:0/task:1/device:GPU:0", node_stats=[node])
    stats = SimpleNamespace(dev_stats=[device])
    (event,) = Steps("worker:0").events(stats, NOON, NOON + 10 * MS)
    assert (event.task, event.lane, event.name) == ("ps:1", "GPU:0", "AddV2")
    assert event.start == NOON + {0: 4, 3_600_000: 8, -500: 0}[skew] * MS


def test_an_op_that_two_tasks_report_counts_once(path):
    timeline = joined({"worker:0": [op("Add", 0, 5, task="ps:0", indirect=True)]})
    timeline.add("ps:0", chunk([op("Add", 0, 4)], profiled=True))
    timeline.write(path)
    assert [each.end for each in read_trace(path)] == [4000]
    assert table(timeline.summary(), "Time by op") == [["Add", "4.00", "ms", "1", "ps:0"]]


def test_overlapping_events_get_rows_that_a_viewer_accepts(path):
    dice = random.Random(0)
    spans = [(dice.randrange(200), dice.randrange(30)) for _ in range(300)]
    events = [op("Add", *each) for each in spans] + [wait(at, at + long) for at, long in spans]
    joined({"worker:10": events, "worker:2": events[:1], "ps:0": events[:1]}).write(path)
    slices = read_trace(path)
    assert len(named(slices, "Add", "worker:10")) == len(named(slices, "barrier b")) == 300
    records = json.loads(path.read_text())["traceEvents"]
    tasks = [each["args"]["name"] for each in records if each["name"] == "process_name"]
    assert tasks == ["ps:0", "worker:2", "worker:10"]


def test_a_long_run_keeps_the_longest_events_and_sums_them_all(path):
    timeline = joined({"ps:0": [op("Add", 100 * n, n) for n in range(1, 101)]}, limit=10)
    timeline.write(path)
    assert [each.end - each.start for each in read_trace(path)] == [*range(91_000, 101_000, 1000)]
    assert table(timeline.summary(), "Time by op") == [["Add", "5.05", "s", "100", "ps:0"]]
    assert "keeps 10 events and drops 90, none longer than 90.00 ms" in timeline.summary()


def test_a_name_stays_text(path):
    name = 'a"\\\n\x1b[31mé'
    timeline = joined({"ps:0": [op(name, 0, 1)]})
    timeline.write(path)
    assert [each.name for each in read_trace(path)] == [name]
    assert "\x1b" not in timeline.summary()


@pytest.mark.parametrize("data", [b"", b"junk", zlib.compress(b'{"format": 2}')])
def test_an_unreadable_part_is_named_and_costs_no_other(data):
    timeline = joined({"ps:0": [op("Add", 0, 1)]})
    timeline.add("worker:3", data)
    assert "worker:3: a part cannot be read" in timeline.summary()
    assert len(table(timeline.summary(), "Time by op")) == 1


def test_an_empty_timeline_is_a_valid_file(path):
    Timeline().write(path)
    assert (read_trace(path), Timeline().summary()) == ([], "Nothing was recorded.")


@pytest.mark.parametrize("name", ["missing/t.json", ".", "pipe", "file/t.json", "x" * 300, "a\0"])
def test_a_bad_path_is_refused_and_leaves_nothing(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "file").touch()
    with pytest.raises(SpecError, match="Choose another path"):
        Timeline().write(tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["file", "pipe"]


def test_a_link_is_written_through(path, tmp_path):
    (tmp_path / "link").symlink_to(path)
    Timeline().write(tmp_path / "link")
    assert ((tmp_path / "link").is_symlink(), read_trace(path)) == (True, [])
