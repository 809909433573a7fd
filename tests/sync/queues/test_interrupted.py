"""A queue's guarantees, after an interrupt at each line and each step of a call."""

import threading
import uuid
from contextlib import suppress

import pytest
from effort import scaled
from sync.harness import Cluster
from sync.operations.interrupting import at_each_line, at_each_step, hook_steps
from sync.queues.using import drain, waiting_tasks
from waiting import until

from tfcluster.errors import ClusterTimeout, QueueClosed
from tfcluster.sync import SharedState
from tfcluster.sync.operations.activity import current_waits

WHERE = ["line", "slow", "lost"]


@pytest.fixture(scope="module")
def worker():
    def connect(task):
        hook_steps()
        task.other = SharedState(task.state.servers, "other:0", timeout=task.state.timeout)

    cluster = Cluster(worker=1)
    cluster.run(connect)
    yield cluster["worker:0"]
    cluster.close()


@pytest.fixture
def run(worker):
    """Gives a scenario two clients' handles on a new queue. It must leave no waiter or undo."""

    def play(task, scenario, capacity):
        name = uuid.uuid4().hex
        mine, theirs = (state.queue(name, capacity) for state in (task.state, task.other))
        result = scenario(mine, theirs)
        until(lambda: not task.state._open().servers.unsettled)
        assert (waiting_tasks(theirs), current_waits()) == ([], [])
        assert threading.active_count() < 40
        return result

    return lambda scenario, capacity=10: worker.submit(play, scenario, capacity).result(200)


def interruptions(where, action, prepare=lambda: None):
    """Yields a function that lets a step arrive which had been lost."""
    prepare()
    action()  # so that the steps are built, and the lines are those of any later call
    if where == "line":
        return (lambda: None for _ in at_each_line(action, prepare))
    return at_each_step(action, where, prepare)


def refill(queue, items):
    drain(queue)
    for item in items:
        queue.put(item)


@pytest.mark.parametrize("where", WHERE)
def test_a_put_lands_once_before_the_next_or_never(run, where):
    def scenario(mine, _):
        seen = set()
        for thaw in interruptions(where, lambda: mine.put("a"), lambda: drain(mine)):
            mine.put("b")
            thaw()
            seen.add("".join(drain(mine)))
        return seen

    assert run(scenario) == {"line": {"b", "ab"}, "slow": {"ab"}, "lost": {"b"}}[where]


@pytest.mark.parametrize("where", WHERE)
def test_a_get_leaves_its_item_at_the_front(run, where):
    def scenario(mine, _):
        seen = set()
        for thaw in interruptions(where, lambda: next(mine), lambda: refill(mine, "ab")):
            first = mine.get(0)
            thaw()
            seen.add("".join([first, *drain(mine)]))
        return seen

    assert run(scenario) == {"ab"}


def test_the_item_reaches_another_consumer_even_if_this_one_does_nothing_more(run):
    def scenario(mine, theirs):
        runs = interruptions("line", mine.get, lambda: theirs.put("a"))
        return {(theirs.get(20), len(theirs)) for _ in runs}

    assert run(scenario) == {("a", 0)}


@pytest.mark.parametrize("where", scaled(WHERE[1:], WHERE))
@pytest.mark.parametrize("side", ["put", "get"])
def test_a_waiter_leaves_and_moves_nothing(run, side, where):
    timeout = 0 if where == "lost" else 0.01  # a step that sleeps would block whoever delivers it

    def scenario(mine, theirs):
        def wait():
            with suppress(ClusterTimeout):
                mine.put("b", timeout) if side == "put" else mine.get(timeout)

        refill(theirs, "a" if side == "put" else "")
        seen = set()
        for thaw in interruptions(where, wait):
            len(mine)  # which waits for the undo
            theirs.get(20) if side == "put" else theirs.put("a", 20)
            thaw()
            seen.add((len(theirs), *waiting_tasks(theirs)))
            theirs.put("a", 20) if side == "put" else theirs.get(20)
        return seen

    assert run(scenario, capacity=1) == {(0,) if side == "put" else (1,)}


def test_items_that_are_put_back_regain_their_order_even_in_a_full_and_closed_queue(run):
    def scenario(mine, theirs):
        from tfcluster.sync.operations.operation import Operation

        store = mine._store
        refill(theirs, "abc")
        gets = [
            Operation(store._servers, store._topic, store._get, store._servers.deadline())
            for _ in range(3)
        ]
        in_hand = [each.__enter__() for each in gets]  # as if three threads were about to return
        refill(theirs, "def")
        theirs.close()
        for index in (1, 0, 2):
            gets[index].leave(None, None, None)
        return "".join(in_hand), "".join(theirs)

    assert run(scenario, capacity=3) == ("abc", "abcdef")


@pytest.mark.parametrize("where", WHERE[1:])
def test_a_close_lands_before_the_next_call_or_never(run, where):
    def is_closed(queue):
        with suppress(QueueClosed):
            queue.put(1)
            return False
        return True

    def scenario(mine, _):
        def prepare():
            store = mine._store
            mine._store = type(store)(store._servers, store._wake_ups, uuid.uuid4().hex, 10)

        seen = set()
        for thaw in interruptions(where, mine.close, prepare):
            before = is_closed(mine)
            thaw()
            seen.add(before == is_closed(mine))
        return seen

    assert run(scenario) == {True}
