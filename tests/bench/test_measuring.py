"""The parts that every figure rests on."""

import mmap
import os
import threading
import types

import numpy as np
import pytest
from waiting import until

from tfcluster.bench import memory, payload, stock, timing
from tfcluster.bench.arguments import parse_size
from tfcluster.bench.result import Metric
from tfcluster.bench.units import parameter, readable


def rounds_at(*rates):
    return [timing.TimedRound(1.0, [rate], [1.0], [None]) for rate in rates]


@pytest.mark.parametrize(
    ("rates", "warmup", "warm"),
    [
        ((), 0, False),
        ((1,), 0, True),
        ((10, 10), 1, False),
        ((10, 10, 10), 1, True),
        ((10, 10, 10), 5, False),
        ((1, 5, 10, 10), 1, False),
        ((1, 5, 10, 10, 9), 1, True),
        (tuple(2**n for n in range(30)), 1, True),
    ],
)
def test_the_warm_up_lasts_while_the_rate_rises(rates, warmup, warm):
    assert timing.is_warm(rounds_at(*rates), warmup) is warm


def test_the_interval_is_common_although_clocks_are_far_apart(monkeypatch):
    """Two hosts, whose steps take 1 s and 4 s. Time passes only in steps and at barriers."""
    host, both, arrivals = threading.local(), threading.Barrier(2, timeout=60), {}

    def gather(value=None):
        arrivals[host.index] = host.now, value
        both.wait()
        host.now = max(now for now, _ in arrivals.values())
        values = [arrivals[index][1] for index in range(2)]
        both.wait()
        return values

    def work(index, cost):
        def step():
            host.now += cost

        host.index, host.now = index, 0
        barrier = types.SimpleNamespace(wait=gather, gather=gather)
        task = types.SimpleNamespace(barrier=lambda *_: barrier)
        timings[index] = timing.measure(task, step, timing.Durations(3, repeats=2, warmup=0))

    clock = types.SimpleNamespace(perf_counter=lambda: host.now + 1e6 * host.index)
    monkeypatch.setattr(timing, "time", clock)
    timings = {}
    threads = [threading.Thread(target=work, args=pair) for pair in ((0, 1), (1, 4))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert timings[0] == timings[1]
    assert timings[0].rounds == [timing.TimedRound(4, [3, 1], [3, 4], [None, None])] * 2
    assert (timings[0].rates(10), timings[0].steps) == ([10, 10], [9, 3])


def test_the_check_sees_parts_that_are_swapped_short_or_off_in_one_place():
    length = 1_000_000
    total = payload.vector(length) * 3
    first, second = (total[cut] for cut in stock.shards(length, 2))
    assert payload.mismatch_in([first, second], length, 3) is None
    assert "should be" in payload.mismatch_in([second, first], length, 3)
    assert "and not 1,000,000" in payload.mismatch_in([first], length, 3)
    second[-1] = np.nan
    assert payload.mismatch_in([first, second], length, 3).startswith("element 999,999 is nan")


def test_the_check_allows_for_where_float32_stops_counting():
    update = payload.vector(7)
    total = update * np.float32(payload.EXACT_COUNT - 1) + update + update + update
    assert payload.mismatch_in([total], 7, payload.EXACT_COUNT + 2) is None


def test_no_shard_is_fed_unaligned():
    vector = payload.vector(100_003)
    assert [vector[cut].ctypes.data % 64 for cut in stock.shards(100_003, 3)] == [0, 0, 0]


@pytest.mark.parametrize("resettable", [True, False])
def test_the_peak_counts_a_segment_that_is_gone_again(monkeypatch, resettable):
    def refuse(*_):
        raise PermissionError

    if not resettable:
        monkeypatch.setattr(memory.Path, "write_text", refuse)
    size = 64_000_000
    np.ones(3 * size, np.uint8)  # an earlier peak, which must not count
    peak = memory.Peak()
    with open(os.memfd_create("segment"), "r+b") as file:
        file.truncate(size)
        with mmap.mmap(file.fileno(), 0) as segment:
            np.frombuffer(segment, np.uint8).fill(1)
            until(lambda: resettable or peak.so_far() > 0.9 * size)
    assert 0.9 * size < peak.stop() < 1.5 * size


def test_a_control_group_limits_what_is_available(monkeypatch, tmp_path):
    files = {"memory.max": "1000", "memory.current": "700", "memory.stat": "inactive_file 200"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    group = (tmp_path, "memory.max", "memory.current", "inactive_file")
    monkeypatch.setattr(memory, "_control_groups", lambda: [group])
    assert memory.available() == 500
    (tmp_path / "memory.max").write_text("max")
    assert memory.available() > 1000


def test_one_outlier_moves_neither_median_nor_spread():
    row = Metric("rate", "B/s", "higher").row({}, "stock", [12, 1000, 10, 11, 13])
    assert (row.median, row.spread) == (12, 1)


@pytest.mark.parametrize(
    ("text", "size", "shown"),
    [
        ("4", 4, "4 B"),
        ("4 b", 4, "4 B"),
        ("64KiB", 65536, "64 KiB"),
        ("1.5mb", 1_500_000, "1.5 MB"),
        ("1G", 10**9, "1 GB"),
        (1_000_004, 1_000_004, "1000004 B"),
    ],
)
def test_sizes(text, size, shown):
    assert (parse_size(text), parameter("size", size)) == (size, shown)


def test_values_are_rounded_before_their_unit_is_chosen():
    assert [readable(999.9e6, "B/s"), readable(0.00099996, "s")] == ["1 GB/s", "1 ms"]
