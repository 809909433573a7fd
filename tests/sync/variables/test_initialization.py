import logging
import threading

import pytest
from effort import scaled
from sync.harness import outcome, set_timeout
from waiting import until

from tfcluster.errors import ClusterTimeout, TFClusterError

SIZE = 20_000  # enough to be sharded


def open_as(task, value):
    return task.variable("v", value).read().tolist()


def initialize_slowly(task, folder):
    def initial():
        (folder / "started").touch()
        until((folder / "finish").exists)
        return [1] * SIZE

    return int(task.variable("v", initial).read()[0])


def take_over(task, heartbeat_timeout):
    from tfcluster.sync.variables import catalog

    task.patch.setattr(catalog, "HEARTBEAT_TIMEOUT", heartbeat_timeout)
    return int(task.variable("v", lambda: [2] * SIZE).read()[0])


def open_and_tell(task, path, initial):
    from tfcluster.sync import barrier

    task.patch.setattr(barrier, "SLOW_WAIT", 0)
    task.patch.setattr(logging.getLogger("tfcluster"), "handlers", [logging.FileHandler(path)])
    return task.variable("v", initial).read().tolist()


def test_only_the_first_to_arrive_runs_its_initializer(reuse):
    rounds = scaled(10, 20)

    def race(task):
        ran, values = [], []
        for number in range(rounds):
            task.barrier("go").wait()
            variable = task.variable(f"v{number}", lambda n=number: ran.append(n) or task.index)
            values.append(int(variable.read()))
        return ran, values

    results = reuse(ps=2, worker=4).run(race)
    winners = sorted((number, index) for index, (ran, _) in enumerate(results) for number in ran)
    assert [number for number, _ in winners] == list(range(rounds))
    assert [values for _, values in results] == [[index for _, index in winners]] * 4


def test_threads_of_one_task_initialize_once(reuse):
    def race(task):
        ran = []

        def add():
            task.variable("v", lambda: ran.append(1) or 0).assign_add(1)

        threads = [threading.Thread(target=add) for _ in range(6)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return len(ran), task.variable("v").read()

    assert reuse(worker=1).run(race) == [(1, 6)]


def test_a_late_or_restarted_task_resets_nothing(reuse):
    cluster = reuse()
    cluster["worker:0"].run(lambda task: task.variable("v", 1).assign_add(4))
    cluster["worker:0"].restart()
    assert cluster.run(open_as, 1) == [5, 5]


def test_an_initializer_may_read_another_variable_but_not_its_own(reuse):
    def nested(task):
        return task.variable("outer", lambda: task.variable("inner", 20).read() + 1).read()

    def circular(task):
        task.variable("loop", lambda: task.variable("loop").read())

    cluster = reuse()
    assert cluster.run(nested) == [21, 21]
    error = cluster["worker:0"].run(outcome, circular)
    assert type(error) is TFClusterError
    assert "would wait for itself" in str(error)


def test_a_name_alone_waits_for_the_creator(reuse, tmp_path):
    cluster, log = reuse(), tmp_path / "log"
    log.touch()
    waiting = cluster["worker:0"].submit(open_and_tell, log, None)
    assert "for another task to create it" in until(log.read_text)
    assert cluster["worker:1"].run(open_as, [3, 4]) == waiting.result() == [3, 4]


def test_ctrl_c_ends_the_wait_for_a_creator(reuse, tmp_path):
    cluster, log = reuse(worker=1), tmp_path / "log"
    log.touch()
    waiting = cluster["worker:0"].submit(outcome, open_and_tell, log, None)
    until(log.read_text)
    cluster["worker:0"].interrupt()
    assert isinstance(waiting.result(2), KeyboardInterrupt)


def test_a_timeout_says_who_was_waited_for(reuse, tmp_path):
    cluster = reuse()
    cluster["worker:1"].run(set_timeout, 1)
    nobody = cluster["worker:1"].run(outcome, open_as, None)
    assert isinstance(nobody, ClusterTimeout)
    assert "no task created it" in str(nobody)
    cluster["worker:0"].submit(initialize_slowly, tmp_path)
    until((tmp_path / "started").exists)
    assert "worker:0 did not finish" in str(cluster["worker:1"].run(outcome, open_as, 0))


def test_an_initializer_that_raises_makes_way_at_once(reuse):
    cluster = reuse(peer_updates=False)
    assert isinstance(cluster["worker:0"].run(outcome, open_as, lambda: 1 / 0), ZeroDivisionError)
    assert cluster["worker:1"].submit(take_over, 60).result(10) == 2


@pytest.mark.parametrize(("peer_updates", "heartbeat_timeout"), [(True, 600), (False, 2.5)])
def test_an_initializer_that_dies_blocks_nobody(reuse, tmp_path, peer_updates, heartbeat_timeout):
    cluster = reuse(ps=2, worker=3, peer_updates=peer_updates)
    cluster["worker:0"].submit(initialize_slowly, tmp_path)
    until((tmp_path / "started").exists)
    others = cluster.submit(take_over, heartbeat_timeout, on=["worker:1", "worker:2"])
    cluster["worker:0"].kill()
    assert [call.result() for call in others] == [2, 2]


def test_a_dead_initializer_is_replaced_even_if_each_wait_is_short(reuse, tmp_path):
    cluster = reuse(peer_updates=False)
    cluster["worker:1"].run(set_timeout, 0.5)
    cluster["worker:0"].submit(initialize_slowly, tmp_path)
    until((tmp_path / "started").exists)
    cluster["worker:0"].kill()
    assert until(lambda: cluster["worker:1"].run(outcome, take_over, 1.5) == 2)


def test_a_slow_initializer_keeps_its_claim(reuse, tmp_path):
    def wait_for_long(task):
        set_timeout(task, 5)
        return take_over(task, 3)

    cluster = reuse(peer_updates=False)
    slow = cluster["worker:0"].submit(initialize_slowly, tmp_path)
    until((tmp_path / "started").exists)
    assert isinstance(cluster["worker:1"].run(outcome, wait_for_long), ClusterTimeout)
    (tmp_path / "finish").touch()
    assert slow.result() == 1


def test_a_frozen_initializer_that_lost_its_claim_overwrites_nothing(reuse, tmp_path):
    cluster = reuse(ps=2, peer_updates=False)
    frozen = cluster["worker:0"].submit(initialize_slowly, tmp_path)
    until((tmp_path / "started").exists)
    cluster["worker:0"].pause()
    assert cluster["worker:1"].run(take_over, 1) == 2
    (tmp_path / "finish").touch()
    cluster["worker:0"].resume()
    assert frozen.result() == 2
