"""What every back end of barriers must do.

Subclass BarrierContract with two fixtures. `via` is passed to `task.barrier`. `workers(n)` starts a
cluster of n workers that are told of each other's deaths. It has `submit` and
`run(function, *args, on=)`, and each `cluster[name]` has `pid`, `kill`, `restart`, `pause` and
`resume`.
"""

import logging
import os
import random
import signal
import sys
import threading
import time

import cloudpickle
import numpy as np
import pytest
from effort import scaled
from waiting import TIMEOUT, until

from tfcluster.errors import BarrierBroken, BarrierTimeout, ClusterTimeout
from tfcluster.sync import barrier as barrier_module


def meet(task, via, timeout=TIMEOUT, among=None):
    """The gathered names, or the error."""
    try:
        return task.barrier("b", among, via).gather(task.name, timeout)
    except (BarrierBroken, KeyboardInterrupt) as error:
        return error


def meet_and_tell(task, via, path, timeout):
    """Writes the slow-wait warning to `path`, which shows that this task has arrived."""
    handler, usual = logging.FileHandler(path), barrier_module.SLOW_WAIT
    logging.getLogger("tfcluster").addHandler(handler)
    barrier_module.SLOW_WAIT = 0.1
    try:
        return meet(task, via, timeout)
    finally:
        barrier_module.SLOW_WAIT = usual
        logging.getLogger("tfcluster").removeHandler(handler)
        handler.close()


def names(count):
    return [f"worker:{i}" for i in range(count)]


class BarrierContract:
    ROUNDS = scaled(200, 10_000)

    @pytest.fixture(autouse=True)
    def _send_functions_whole(self):
        cloudpickle.register_pickle_by_value(sys.modules[__name__])

    @pytest.fixture
    def arrive(self, via, tmp_path):
        """Sends a task to the barrier, and returns its call once it waits there."""

        def arrive(cluster, name, timeout=TIMEOUT):
            path = tmp_path / f"{name}.log"
            path.write_text("")
            (call,) = cluster.submit(meet_and_tell, via, path, timeout, on=name)
            until(path.read_text)
            return call

        return arrive

    def test_nobody_passes_a_round_before_all_have_reached_it(self, workers, via, tmp_path):
        path, rounds = tmp_path / "reached", self.ROUNDS
        np.zeros(3, np.int64).tofile(path)

        def race(task):
            reached, dice = np.memmap(path, np.int64), random.Random(task.index)
            barrier = task.barrier("b", None, via)
            for number in range(1, rounds + 1):
                if dice.random() < 0.05:
                    time.sleep(dice.uniform(0, 0.003))
                reached[task.index] = number
                barrier.wait()
                seen = reached.tolist()
                assert number <= min(seen) <= max(seen) <= number + 1, (number, seen)
            return number

        assert [call.result(200) for call in workers(3).submit(race)] == [rounds] * 3

    def test_gather_returns_each_rounds_values_in_rank_order(self, workers, via):
        def gather(task):
            barrier = task.barrier("b", names(3)[::-1], via)
            return [barrier.gather((task.index, b"\0" * number)) for number in range(20)]

        expected = [[(index, b"\0" * number) for index in range(3)] for number in range(20)]
        assert workers(3).run(gather) == [expected] * 3

    def test_gather_carries_values_near_the_size_limit(self, workers, via):
        def gather(task):
            arrays = task.barrier("b", None, via).gather(np.full(700_000, task.index, np.uint8))
            return [int(array.sum()) for array in arrays]

        assert workers(2).run(gather) == [[0, 700_000]] * 2

    def test_a_barrier_of_one_passes_at_once(self, workers, via):
        assert workers(1).run(meet, via) == [["worker:0"]]

    def test_groups_that_share_a_name_are_apart(self, workers, via):
        cluster, groups = workers(4), [names(4)[:2], names(4)[2:]]
        calls = [cluster.submit(meet, via, TIMEOUT, group, on=group) for group in groups]
        for group, pair in zip(groups, calls, strict=True):
            assert [call.result() for call in pair] == [group] * 2

    def test_threads_of_a_task_wait_at_different_barriers(self, workers, via):
        def in_threads(task):
            seen = {}

            def loop(name):
                barrier = task.barrier(name, None, via)
                seen[name] = [barrier.gather([name, number]) for number in range(30)]

            threads = [threading.Thread(target=loop, args=[name]) for name in "xyz"]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            return seen

        expected = {name: [[[name, number]] * 2 for number in range(30)] for name in "xyz"}
        assert workers(2).run(in_threads) == [expected] * 2

    def test_a_timeout_breaks_the_round_for_all_and_the_next_is_fresh(self, workers, via, arrive):
        cluster = workers(4)
        patient = arrive(cluster, "worker:0")
        (own,) = cluster.run(meet, via, 0.3, on="worker:1")
        other = patient.result(2)
        assert isinstance(own, BarrierTimeout)
        assert isinstance(own, ClusterTimeout)
        assert type(other) is BarrierBroken
        assert own.missing == other.missing == ["worker:2", "worker:3"]
        assert "worker:2, worker:3 did not arrive" in str(own)
        assert "worker:1 timed out" in str(other)
        assert cluster.run(meet, via) == [names(4)] * 4

    def test_a_wait_that_failed_does_not_count(self, workers, via):
        cluster = workers(2)
        assert cluster.run(meet, via, 0.1, on="worker:0")[0].missing == ["worker:1"]
        assert cluster.run(meet, via, 0.1, on="worker:1")[0].missing == ["worker:0"]

    def test_a_round_passes_for_all_or_for_none_when_timeouts_race(self, workers, via):
        rounds = scaled(25, 60)

        def race(task):
            barrier, dice, passed = task.barrier("b", None, via), random.Random(task.index), []
            longest = 0.006  # it follows the machine's speed, so that rounds keep going both ways
            for attempt in range(100_000):
                time.sleep(dice.uniform(0, 0.004))
                try:
                    passed.append(barrier.gather(attempt, dice.uniform(0, longest)))
                    longest *= 0.8
                except BarrierBroken as error:
                    assert error.missing  # noqa: PT017
                    longest *= 1.1
                if len(passed) == rounds:
                    return passed

        first, *others = workers(3).run(race)
        assert others == [first, first]
        assert max(first[-1]) >= rounds, "no round broke, so nothing was tested"

    def test_a_long_wait_logs_who_is_awaited(self, workers, arrive, tmp_path):
        arrive(workers(3), "worker:1")
        warning = (tmp_path / "worker:1.log").read_text()
        assert 'Barrier "b" has waited over' in warning
        assert "for worker:0, worker:2." in warning

    def test_a_death_breaks_the_round_for_all_within_two_seconds(self, workers, arrive):
        cluster = workers(4)
        calls = [arrive(cluster, name) for name in names(2)]
        killed = time.monotonic()
        cluster["worker:2"].kill()
        errors = [call.result() for call in calls]
        assert time.monotonic() - killed < 2
        for error in errors:
            assert type(error) is BarrierBroken
            assert error.missing == ["worker:2"]
            assert "worker:2 was killed by SIGKILL before it arrived" in str(error)

    def test_a_member_that_is_dead_already_breaks_the_round(self, workers, via):
        cluster = workers(2)
        cluster.run(meet, via)
        cluster["worker:1"].kill()
        assert cluster.submit(meet, via, on="worker:0")[0].result(2).missing == ["worker:1"]

    def test_a_member_that_raises_breaks_the_round_and_can_come_back(self, workers, via, arrive):
        def fail(task):
            raise ValueError("no data")

        cluster = workers(2)
        waiting = arrive(cluster, "worker:0")
        with pytest.raises(Exception, match="no data"):
            cluster.run(fail, on="worker:1")
        error = waiting.result(2)
        assert error.missing == ["worker:1"]
        assert "worker:1 raised ValueError: no data" in str(error)

        assert cluster.submit(meet, via, on="worker:0")[0].result(3).missing == ["worker:1"]

        waiting = arrive(cluster, "worker:0")
        assert cluster.run(meet, via, on="worker:1") == [names(2)]
        assert waiting.result() == names(2)

    def test_a_restart_during_the_wait_breaks_the_round(self, workers, via, arrive):
        cluster = workers(2)
        waiting = arrive(cluster, "worker:0")
        cluster["worker:0"].pause()
        cluster["worker:1"].restart()
        cluster["worker:0"].resume()
        assert waiting.result(2).missing == ["worker:1"]
        assert cluster.run(meet, via) == [names(2)] * 2

    def test_a_member_that_passes_and_dies_does_not_break_that_round(self, workers, via, arrive):
        cluster = workers(2)
        slow = arrive(cluster, "worker:0")
        cluster["worker:0"].pause()
        assert cluster.run(meet, via, on="worker:1") == [names(2)]
        cluster["worker:1"].kill()
        cluster["worker:0"].resume()
        assert slow.result() == names(2)

    def test_a_member_that_dies_waiting_is_not_counted_twice(self, workers, via, arrive):
        cluster = workers(3)
        arrive(cluster, "worker:0")
        cluster["worker:0"].restart()
        calls = [arrive(cluster, "worker:0"), arrive(cluster, "worker:1")]
        assert not any(call.done() for call in calls)
        calls += cluster.submit(meet, via, on="worker:2")
        assert [call.result() for call in calls] == [names(3)] * 3
        assert cluster.run(meet, via) == [names(3)] * 3

    def test_a_frozen_waiter_takes_nobodys_release(self, workers, via, arrive):
        cluster = workers(3)
        frozen = arrive(cluster, "worker:0")
        cluster["worker:0"].pause()
        assert cluster.run(meet, via, on=names(3)[1:]) == [names(3)] * 2
        (error,) = cluster.run(meet, via, 0.2, on="worker:1")
        assert error.missing == ["worker:0", "worker:2"]
        cluster["worker:0"].resume()
        assert frozen.result() == names(3)

    def test_ctrl_c_ends_a_wait_and_leaves_it_uncounted(self, workers, via, arrive):
        cluster = workers(2)
        waiting = arrive(cluster, "worker:0")
        os.kill(cluster["worker:0"].pid, signal.SIGINT)
        assert isinstance(waiting.result(2), KeyboardInterrupt)
        assert cluster.run(meet, via, 0.2, on="worker:1")[0].missing == ["worker:0"]
        assert cluster.run(meet, via) == [names(2)] * 2
