"""Many that come at once must not take more steps each than a few do."""

import threading
from collections import Counter

import pytest
from sync.harness import inject_aborts
from waiting import until

CROWD = 24


def count_writes(task):
    """A waiter's look at an unchanged document is no write."""
    from tfcluster.sync.link import Link

    run, writes = Link.run, Counter()

    def counted(link, line, program, *feeds):
        kind = program[0].__name__
        writes[kind] += kind == "_append" or (kind == "_swap" and feeds[1][0] != feeds[1][1])
        return run(link, line, program, *feeds)

    Link.run = counted
    return writes


def queue_up(task, resent):
    from tfcluster.sync.cells import Cell
    from tfcluster.sync.lines import key_of

    if resent:
        inject_aborts("after")
    gate, order = threading.Barrier(CROWD), []
    servers = task.state._open().servers
    cell = Cell(servers, key_of("lock", "crowded"))

    def enter():
        gate.wait()
        with task.lock("crowded"):
            order.append(threading.get_ident())

    def waiters():
        return cell.read(servers.deadline())["waiters"]

    threads = [threading.Thread(target=enter) for _ in range(CROWD)]
    with task.lock("crowded"):
        writes = count_writes(task)
        for thread in threads:
            thread.start()
        until(lambda: len(waiters()) >= CROWD)
        queued, steps = len(waiters()), writes.total()
    for thread in threads:
        thread.join()
    return queued, steps, len(set(order)), cell.read_text(servers.deadline())


@pytest.mark.parametrize("resent", [False, True])
def test_each_joins_the_queue_of_a_lock_in_two_steps(start, resent):
    assert start(worker=1).run(queue_up, resent) == [(CROWD, 2 * CROWD, CROWD, b"")]
