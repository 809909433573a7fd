import random
import threading
import time

import pytest
from effort import scaled
from sync.barriers.contract import BarrierContract, meet, names
from sync.harness import inject_aborts, outcome
from waiting import until

from tfcluster.errors import BarrierBroken, BarrierTimeout, PeerLost, TFClusterError
from tfcluster.sync import barrier as barrier_module


def count_steps(task):
    from tfcluster.sync.rpc.link import ServerLink

    run, task.steps = ServerLink.run, []

    def counted(link, thread, program, *feeds):
        task.steps.append(program[0].__name__)
        return run(link, thread, program, *feeds)

    task.patch.setattr(ServerLink, "run", counted)


class TestServerBackend(BarrierContract):
    @pytest.fixture
    def via(self):
        return "server"

    @pytest.fixture
    def workers(self, reuse):
        return lambda count: reuse(worker=count)

    def test_without_peer_updates_a_dead_member_is_named_at_the_timeout(self, reuse, via):
        cluster = reuse(peer_updates=False)
        cluster["worker:1"].kill()
        (error,) = cluster.run(meet, via, 0.3, on="worker:0")
        assert isinstance(error, BarrierTimeout)
        assert error.missing == ["worker:1"]

    def test_an_interrupt_tells_the_other_waiters_who_gave_up(self, reuse, arrive):
        cluster = reuse(worker=3)
        other, _ = arrive(cluster, "worker:0"), arrive(cluster, "worker:1")
        cluster["worker:1"].interrupt()
        assert "worker:1 was interrupted while waiting for worker:2" in str(other.result(2))

    def test_a_dead_server_is_named_within_two_seconds(self, reuse, arrive):
        def meet_again(task):
            return outcome(task, meet, "server")

        cluster = reuse()
        waiting = arrive(cluster, "worker:0")
        cluster["ps:0"].kill()
        with pytest.raises(AssertionError, match=r"PeerLost: ps:0, .* was killed by SIGKILL"):
            waiting.result(2)
        assert cluster["worker:1"].submit(meet_again).result(2).task == "ps:0"

    def test_a_frozen_server_is_blamed_and_the_wait_is_withdrawn_later(self, reuse, via):
        cluster = reuse()
        cluster.run(meet, via)
        cluster["ps:0"].pause()
        error = cluster["worker:0"].submit(outcome, meet, via, 0.2).result(5)
        assert isinstance(error, PeerLost)
        assert error.task == "ps:0"
        cluster["ps:0"].resume()
        cluster["worker:0"].run(lambda task: task.state._client.servers.threads.drain(30))
        assert cluster.run(meet, via, 0.2, on="worker:1")[0].missing == ["worker:0"]

    def test_a_lost_wake_up_only_delays_the_waiters(self, reuse, arrive, via):
        def wake_nobody(task):
            import tensorflow as tf

            from tfcluster.sync.primitives import wake_up

            wake_up.wake = lambda handle, token: tf.no_op()

        cluster = reuse(new_clients=True)
        cluster["worker:1"].run(wake_nobody)
        calls = [arrive(cluster, "worker:0"), cluster["worker:1"].submit(meet, via)]
        assert [call.result(5) for call in calls] == [names(2)] * 2


def test_a_round_takes_one_step_and_a_wait_does_not_poll(reuse):
    def rounds(task):
        barrier = task.barrier("b")
        barrier.wait()
        count_steps(task)
        for _ in range(50):
            barrier.wait()
        return len(task.steps)

    def wait_alone(task):
        task.steps.clear()
        meet(task, "server", 1.5)
        return len(task.steps)

    cluster = reuse()
    assert all(50 <= steps < 60 for steps in cluster.run(rounds))
    assert cluster["worker:0"].run(wait_alone) <= 5


@pytest.mark.parametrize("when", ["before", "after"])
def test_an_aborted_arrival_counts_once(reuse, when):
    count = scaled(30, 100)

    def rounds(task):
        injected = inject_aborts(when, every=2 + task.index)
        barrier = task.barrier("b")
        return [barrier.gather(number) for number in range(count)], len(injected)

    for gathered, injected in reuse(worker=3, new_clients=True).run(rounds):
        assert gathered == [[number] * 3 for number in range(count)]
        assert injected > count / 5


def test_survivors_agree_on_every_round_whenever_a_member_is_killed(reuse, tmp_path):
    def until_broken(task):
        barrier, passed = task.barrier("b"), 0
        try:
            while True:
                barrier.wait()
                passed += 1
                if passed == 3:
                    (tmp_path / "running").touch()
        except BarrierBroken as error:
            return passed, error.missing

    cluster, dice = reuse(worker=3), random.Random(4)
    for _ in range(scaled(3, 6)):
        victim = dice.choice(cluster.names)
        calls = dict(zip(cluster.names, cluster.submit(until_broken), strict=True))
        until((tmp_path / "running").exists)
        time.sleep(dice.uniform(0.01, 0.03))
        cluster[victim].kill()
        first, second = (call.result(5) for name, call in calls.items() if name != victim)
        assert first == second
        assert first[1] == [victim]
        (tmp_path / "running").unlink()
        cluster[victim].restart()


def test_a_wait_may_outlast_the_sessions_own_timeout(reuse):
    def wait_long(task):
        task.state._open().servers.home._timeout = 1
        return meet(task, "server", 2.5)

    error = reuse(new_clients=True)["worker:0"].run(wait_long)
    assert isinstance(error, BarrierTimeout)
    assert error.missing == ["worker:1"]


def test_the_server_is_not_blamed_for_the_time_that_a_step_takes_to_build(reuse):
    def build_slowly(task):
        from tfcluster.sync.barriers import steps
        from tfcluster.sync.rpc import watching

        def slow(count, giving_up):
            time.sleep(1.5 * watching.GRACE * giving_up)
            return arrive(count, giving_up)

        arrive, steps.arrive = steps.arrive, slow
        task.variable("connected", 0)
        return meet(task, "server", 0.1)

    error = reuse(new_clients=True)["worker:0"].run(build_slowly)
    assert isinstance(error, BarrierTimeout)
    assert error.missing == ["worker:1"]


def test_a_second_thread_at_the_same_barrier_is_refused(reuse):
    def twice(task):
        first = threading.Thread(target=meet, args=[task, "server"], daemon=True)
        first.start()
        until(lambda: barrier_module._waiting)
        return outcome(task, meet, "server")

    error = reuse(new_clients=True)["worker:0"].run(twice)
    assert type(error) is TFClusterError
    assert "Another thread of worker:0" in str(error)
