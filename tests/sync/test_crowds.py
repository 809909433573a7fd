"""Many that come at once must not take more steps each than a few do."""

import threading

import pytest
from sync.harness import inject_aborts, read_lock
from waiting import until

CROWD = 24


def record_edits():
    """What each step on a lock is fed: the old front, the new one, and the addition."""
    from tfcluster.sync.link import Link

    run, edits = Link.run, []

    def recorded(link, line, program, *feeds):
        if program[0].__name__ == "_edit":
            edits.append(tuple(feeds[1]))
        return run(link, line, program, *feeds)

    Link.run = recorded
    return edits


def queue_up(task, resent):
    if resent:
        inject_aborts("after")
    gate, order = threading.Barrier(CROWD), []

    def enter():
        gate.wait()
        with task.lock("crowded"):
            order.append(threading.get_ident())

    def waiters():
        return list(read_lock(task, "crowded").waiters())

    threads = [threading.Thread(target=enter) for _ in range(CROWD)]
    with task.lock("crowded"):
        edits = record_edits()
        for thread in threads:
            thread.start()
        until(lambda: len(waiters()) >= CROWD)
        queued, joins = len(waiters()), sum(bool(tail) for _, _, tail in edits)
    for thread in threads:
        thread.join()
    # The most is the free first line, a waiter that is passed over, and the one behind it.
    assert max(part.count(b"\n") for edit in edits for part in edit) <= 3
    return queued, joins, len(set(order)), read_lock(task, "crowded").text


@pytest.mark.parametrize("resent", [False, True])
def test_each_joins_a_locks_queue_in_one_step_and_no_step_carries_the_queue(start, resent):
    assert start(worker=1).run(queue_up, resent) == [(CROWD, CROWD, CROWD, b"")]
