"""Variables that several tasks use at once."""

import threading

import numpy as np
import pytest
from effort import scaled
from sync.harness import shrink_blocks


def spoil_mutexes(task):
    """Lets every task through at once, as a mutex does after one of its waiters was cancelled."""
    from tfcluster.sync.rpc import graph

    mutex = graph.mutex
    graph.mutex = lambda name: mutex(f"{name}/{task.name}")


@pytest.mark.parametrize("mutexes", [True, False])
def test_fetch_add_gives_each_value_once(reuse, mutexes):
    count = scaled(60, 250)

    def draw(task):
        if not mutexes:
            spoil_mutexes(task)
        counter = task.variable("counter", 0)
        task.barrier("ready").wait()
        return [counter.fetch_add(1) for _ in range(count)]

    assert sorted(np.concatenate(reuse(worker=4, new_clients=not mutexes).run(draw))) == list(
        range(4 * count)
    )


def test_compare_and_set_loses_no_concurrent_add(reuse):
    rounds = scaled(30, 100)

    def count(task):
        counter = task.variable("counter", 0)
        task.barrier("ready").wait()
        for _ in range(rounds):
            counter.assign_add(1)
            while not counter.compare_and_set(seen := counter.read(), seen + 1):
                pass
        task.barrier("counted").wait()
        return counter.read()

    assert reuse(worker=3).run(count) == [6 * rounds] * 3


@pytest.mark.parametrize("rows", [100, 2000])
def test_concurrent_row_updates_with_repeats_are_all_applied(reuse, rows):
    rounds = scaled(8, 25)

    def add(task):
        table = task.variable("table", shape=(rows, 64), dtype="float32")

        def loop():
            for _ in range(rounds):
                table.scatter_add([0, rows - 1] * 500, 1)

        threads = [threading.Thread(target=loop) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        task.barrier("added").wait()
        return np.unique(table.gather([0, rows - 1])).tolist(), int(table.read()[1:-1].sum())

    assert reuse(ps=2, worker=3).run(add) == [([3 * 2 * rounds * 500], 0)] * 3


@pytest.mark.parametrize(
    ("ps", "size", "mutexes"), [(1, 8, True), (1, 200, True), (3, 300, True), (2, 70, False)]
)
def test_a_read_is_never_a_mix_of_versions(reuse, ps, size, mutexes):
    def work(task):
        if not mutexes:
            spoil_mutexes(task)
        shrink_blocks(task)
        weights = task.variable("weights", shape=[size], dtype="int32")
        stop = task.variable("stop", False)

        def write():
            weights.assign_add(1)
            weights.scatter_add(np.arange(size), 1)
            weights.assign(weights.add_and_read(1) + 1000 * task.index)

        # Each prepares its steps first, so that none spins while another does.
        write() if task.index else (weights.read(), weights.gather([0]))
        task.barrier("ready").wait()
        if task.index:
            while not stop.read():
                write()
            return None
        reads = []
        while len({int(read[0]) for read in reads}) < scaled(15, 40):
            reads += [weights.read(), weights.gather(np.arange(size))]
        stop.assign(True)
        return reads

    reads = reuse(ps=ps, worker=3, new_clients=not mutexes).run(work)[0]
    assert all(len(set(read)) == 1 for read in reads)
