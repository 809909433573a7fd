import signal
import threading
import time

import pytest
from effort import scaled
from sync.harness import inject_aborts, outcome, read_lock, set_timeout
from waiting import until

from tfcluster.errors import ClusterTimeout, PeerLost, TFClusterError


def take(task, timeout=None):
    task.held = task.lock("l", timeout)
    task.held.__enter__()
    return task.name


def release(task):
    task.held.__exit__(None, None, None)


def queue(task):
    return [waiter.task for waiter in read_lock(task, "l").waiters()]


def line_up(cluster, name):
    """Sends a task to the lock, and returns its call once worker:0 sees it waiting."""
    call = cluster[name].submit(outcome, take)
    until(lambda: name in cluster["worker:0"].run(queue))
    return call


@pytest.mark.parametrize("aborts", [None, "before", "after"])
def test_tasks_and_their_threads_exclude_each_other(reuse, aborts):
    rounds = scaled(4, 25)

    def count(task):
        if aborts:
            from tfcluster.sync.primitives import wake_up

            # An abort after a waiter's step loses its wake-up.
            wake_up.RECHECK = 0.05
            inject_aborts(aborts, every=3)
        total, lock = task.variable("total", 0), task.lock("l")

        def loop():
            for _ in range(rounds):
                with lock:
                    total.assign(total.read() + 1)

        threads = [threading.Thread(target=loop) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        task.barrier("counted").wait()
        return total.read()

    assert reuse(worker=3, new_clients=True).run(count) == [6 * rounds] * 3


def test_waiters_are_woken_in_their_order(reuse):
    cluster = reuse(worker=3)
    cluster["worker:0"].run(take)
    first, second = line_up(cluster, "worker:2"), line_up(cluster, "worker:1")
    cluster["worker:0"].run(release)
    assert first.result() == "worker:2"
    assert not second.done()
    cluster["worker:2"].run(release)
    assert second.result() == "worker:1"


def test_a_timeout_names_the_holder_and_leaves_the_queue(reuse):
    cluster = reuse()
    assert cluster["worker:0"].run(take, 0) == "worker:0"
    error = cluster["worker:1"].run(outcome, take, 0.2)
    assert isinstance(error, ClusterTimeout)
    assert 'Lock "l" timed out' in str(error)
    assert "worker:0 holds it" in str(error)
    assert cluster["worker:0"].run(queue) == []


def test_a_waiter_leaves_from_the_middle_and_the_dead_leave_nothing(reuse):
    cluster = reuse(worker=4)
    cluster["worker:0"].run(take)
    _, middle, _ = (line_up(cluster, f"worker:{index}") for index in (1, 2, 3))
    cluster["worker:2"].interrupt()
    assert isinstance(middle.result(), KeyboardInterrupt)
    assert cluster["worker:0"].run(queue) == ["worker:1", "worker:3"]
    cluster["worker:1"].kill()
    cluster["worker:3"].kill()
    cluster["worker:0"].run(release)
    assert cluster["worker:0"].run(lambda task: read_lock(task, "l").text) == b""


def test_a_dead_holders_lock_passes_to_exactly_one_waiter(reuse):
    cluster = reuse(worker=4)
    cluster["worker:3"].run(take)
    first, second = line_up(cluster, "worker:1"), line_up(cluster, "worker:2")
    cluster["worker:3"].kill()
    assert first.result(2) == "worker:1"
    assert "worker:1 holds it" in str(cluster["worker:0"].run(outcome, take, 0.5))
    assert not second.done()


def test_a_restarted_holder_does_not_wait_for_its_former_self(reuse):
    worker = reuse(worker=1)["worker:0"]
    worker.run(take)
    worker.restart()
    assert worker.run(take, 1) == "worker:0"


@pytest.mark.parametrize(("fault", "peer_updates"), [("pause", True), ("kill", False)])
def test_no_timer_takes_a_lock_away(reuse, fault, peer_updates):
    cluster = reuse(peer_updates=peer_updates)
    cluster["worker:0"].run(take)
    getattr(cluster["worker:0"], fault)()
    assert "worker:0 holds it" in str(cluster["worker:1"].run(outcome, take, 1.5))


@pytest.mark.parametrize("fault", ["pause", "kill"])
def test_a_waiter_that_is_frozen_or_dead_is_passed_over(reuse, fault):
    cluster = reuse(worker=3, peer_updates=False)
    cluster["worker:0"].run(take)
    line_up(cluster, "worker:1")
    behind = line_up(cluster, "worker:2")
    getattr(cluster["worker:1"], fault)()
    cluster["worker:0"].run(release)
    assert behind.result(5) == "worker:2"


def test_the_waiter_behind_a_frozen_one_keeps_its_place(reuse):
    def look_only_when_woken(task):
        from tfcluster.sync.locks import claims

        task.patch.setattr(claims, "RECHECK", 600)

    def be_patient(task):
        from tfcluster.sync.locks import claims

        task.patch.setattr(claims, "_FRONT_WAITER_TIMEOUT", 2)  # for a busy machine

    cluster = reuse(worker=4)
    cluster["worker:2"].run(look_only_when_woken)
    cluster["worker:3"].run(be_patient)
    cluster["worker:0"].run(take)
    _, second, third = (line_up(cluster, f"worker:{index}") for index in (1, 2, 3))
    cluster["worker:1"].pause()
    cluster["worker:0"].run(release)
    until(lambda: second.done() or third.done())
    assert not third.done()
    assert second.result() == "worker:2"


def test_a_waiter_that_was_passed_over_joins_again(reuse):
    cluster = reuse(worker=3)
    cluster["worker:0"].run(take)
    frozen, behind = line_up(cluster, "worker:1"), line_up(cluster, "worker:2")
    cluster["worker:1"].pause()
    cluster["worker:0"].run(release)
    assert behind.result() == "worker:2"
    cluster["worker:1"].resume()
    until(lambda: cluster["worker:0"].run(queue) == ["worker:1"])
    cluster["worker:2"].run(release)
    assert frozen.result() == "worker:1"


def test_ctrl_c_ends_a_wait_and_leaves_the_queue(reuse):
    cluster = reuse()
    cluster["worker:0"].run(take)
    waiting = line_up(cluster, "worker:1")
    cluster["worker:1"].interrupt()
    assert isinstance(waiting.result(2), KeyboardInterrupt)
    assert cluster["worker:0"].run(queue) == []


def test_reentry_is_an_error_and_an_error_releases(reuse):
    def nested(task):
        with task.lock("l"), task.lock("other"), task.lock("l"):
            pass

    cluster = reuse()
    error = cluster["worker:0"].run(outcome, nested)
    assert type(error) is TFClusterError
    assert "not re-entrant" in str(error)
    assert cluster["worker:1"].run(take, 0) == "worker:1"


def test_a_lock_that_is_entered_by_hand_is_held_until_it_is_left(reuse):
    def enter_twice(task):
        task.held = lock = task.lock("l")
        for last in False, True:
            lock.__enter__()
            task.leave = lock.__exit__  # which frees the one that was looked up before
            if not last:
                task.leave(None, None, None)

    cluster = reuse()
    cluster["worker:0"].run(enter_twice)
    assert "worker:0 holds it" in str(cluster["worker:1"].run(outcome, take, 0.5))


@pytest.mark.parametrize("handler_takes_it", [True, False])
def test_a_waiter_that_is_in_a_signal_handler_holds_nobody_up(reuse, tmp_path, handler_takes_it):
    def install(task):
        def handler(*_):
            (tmp_path / "paused").touch()
            if handler_takes_it:
                with task.lock("l", 30):
                    (tmp_path / "taken").touch()
            else:
                time.sleep(1)  # longer than a caller that runs is ever away
                (tmp_path / "away").touch()
            until((tmp_path / "go").exists)

        signal.signal(signal.SIGINT, handler)

    cluster = reuse(new_clients=True)
    holder, waiter = cluster.clients
    waiter.run(install)
    holder.run(take)
    waiting = line_up(cluster, "worker:1")
    waiter.interrupt()
    until((tmp_path / ("paused" if handler_takes_it else "away")).exists)
    holder.run(release)
    until(lambda: not handler_takes_it or (tmp_path / "taken").exists())
    holder.run(take, 10)
    holder.run(release)
    (tmp_path / "go").touch()
    assert waiting.result() == "worker:1"


def test_a_read_that_hangs_on_another_server_does_not_keep_the_lock(reuse, tmp_path):
    def read_under_lock(task):
        with task.lock("l"):
            (tmp_path / "reading").touch()
            task.large.read()

    def open_large(task):
        task.large = task.variable("large", shape=40_000, dtype="int32")

    cluster = reuse(ps=2)
    cluster.run(open_large)
    cluster["ps:1"].pause()
    reading = cluster["worker:0"].submit(outcome, read_under_lock)
    until((tmp_path / "reading").exists)
    cluster["worker:0"].interrupt()
    assert isinstance(reading.result(), KeyboardInterrupt)
    assert cluster["worker:1"].run(take, 10) == "worker:1"


def test_a_release_on_a_frozen_server_takes_effect_when_it_thaws(reuse):
    cluster = reuse()
    cluster["worker:0"].run(take)
    cluster["worker:0"].run(set_timeout, 0)
    cluster["ps:0"].pause()
    assert isinstance(cluster["worker:0"].run(outcome, release), PeerLost)
    cluster["ps:0"].resume()
    assert cluster["worker:1"].run(take, 10) == "worker:1"


def test_a_waiter_learns_of_a_dead_server_and_a_restarted_one_grants_nothing(reuse):
    cluster = reuse(worker=3)
    cluster["worker:0"].run(take)
    waiting = line_up(cluster, "worker:1")
    killed = time.monotonic()
    cluster["ps:0"].kill()
    assert waiting.result().task == "ps:0"
    assert time.monotonic() - killed < 2
    cluster["ps:0"].restart()
    assert "ps:0 was restarted" in str(cluster["worker:2"].run(outcome, take))
