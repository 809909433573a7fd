"""Many that come at once must not take more steps each than a few do."""

import threading

import pytest
from sync.harness import inject_aborts, read_lock
from waiting import until

CROWD = 24


def record(*steps):
    """The texts that each step with one of these names is fed."""
    from tfcluster.sync.rpc.link import ServerLink

    run, fed = ServerLink.run, []

    def recorded(link, thread, program, *feeds):
        if program[0].__name__ in steps:
            fed.append(feeds[-1].tolist())
        return run(link, thread, program, *feeds)

    ServerLink.run = recorded
    return fed


def queue_up(task, resent):
    if resent:
        inject_aborts("after")
    together, order = threading.Barrier(CROWD), []

    def enter():
        together.wait()
        with task.lock("crowded"):
            order.append(threading.get_ident())

    def waiters():
        return list(read_lock(task, "crowded").waiters())

    threads = [threading.Thread(target=enter) for _ in range(CROWD)]
    with task.lock("crowded"):
        edits = record("_edit")  # the old front, the new one, and the addition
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
def test_each_joins_a_locks_queue_in_one_step_and_no_step_is_fed_the_queue(reuse, resent):
    assert reuse(worker=1, new_clients=True).run(queue_up, resent) == [(CROWD, CROWD, CROWD, b"")]


def await_creation(task):
    from tfcluster.sync.variables.entries import register_of

    task.variable("first", 0)  # a client's first call has steps of its own
    servers = task.state._open().servers
    entry = register_of(servers, "late")
    together, values = threading.Barrier(CROWD), []

    def wait():
        together.wait()
        values.append(int(task.variable("late").read()))

    threads = [threading.Thread(target=wait) for _ in range(CROWD)]
    writes = record("_append", "_swap")
    for thread in threads:
        thread.start()
    until(lambda: len(entry.read(servers.deadline()).get("waiters", ())) == CROWD)
    joins = len(writes)
    task.variable("late", 7)
    for thread in threads:
        thread.join()
    return joins, values


def test_each_joins_the_wait_for_a_variable_in_one_step(reuse):
    assert reuse(worker=1, new_clients=True).run(await_creation) == [(CROWD, [7] * CROWD)]
