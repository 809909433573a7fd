"""Shared state on clusters of our own launcher, which reports deaths."""

import os
import re
import sys
import time

import numpy as np
import pytest
from effort import scaled
from sync.barriers.contract import BarrierContract
from waiting import until

import tfcluster


class TestLaunchedBackends(BarrierContract):
    def pytest_generate_tests(self, metafunc):
        # Plain servers pass all of the contract. What the launcher adds is its reports of deaths.
        needs_launcher = re.search("death|dead|raises|restart|ctrl_c", metafunc.function.__name__)
        marks = [] if needs_launcher else [pytest.mark.thorough]
        metafunc.parametrize("via", ["auto", pytest.param("server", marks=marks)])

    @pytest.fixture
    def workers(self, tf_cluster_factory, via):
        clusters = []
        if via == "server":
            self.ROUNDS = 1000  # plain servers run the full count

        def start(count):
            clusters.append(tf_cluster_factory(worker={"replicas": count, "server": False}))
            return clusters[-1]

        yield start
        for cluster in clusters:
            cluster.close()


def test_the_default_barrier_needs_no_tensorflow_and_an_exit_breaks_only_the_next_round(
    run_spec, script
):
    command = script("""
        import tfcluster
        task = tfcluster.current_task()
        print(task.gather("names", task.name, among=["worker", "chief"]))
        if task.index == 1:
            os._exit(0)
        try:
            task.barrier("names").wait()
        except tfcluster.BarrierBroken as error:
            print(error.missing, "tensorflow" in sys.modules, error)
    """)
    run = run_spec({"worker": {"replicas": 2, "command": command}, "chief": {"command": command}})
    names, broken = run.finish().lines_of("chief:0")
    assert names == "['chief:0', 'worker:0', 'worker:1']"
    assert broken.startswith("['worker:1'] False Barrier \"names\" broke after")
    assert "worker:1 exited with code 0 before it arrived. Log: " in broken
    assert list(run.summary["tasks"]) == ["worker:0", "worker:1", "chief:0"]


@pytest.mark.tfcluster(ps=2, worker=3)
def test_fetch_add_hands_out_each_value_once(tf_cluster):
    count = scaled(30, 250)

    def draw(task):
        counter = task.variable("counter", 0)
        return [int(counter.fetch_add(1)) for _ in range(count)]

    assert sorted(np.concatenate(tf_cluster.run(draw))) == list(range(3 * count))


def test_a_dead_holders_lock_passes_on(tf_cluster, tmp_path):
    def hold(task):
        with task.lock("l"):
            (tmp_path / "held").touch()
            time.sleep(600)

    def take(task, timeout):
        with task.lock("l", timeout):
            return task.name

    tf_cluster.submit(hold, on="worker:0")
    until((tmp_path / "held").exists)
    with pytest.raises(tfcluster.TaskFailed, match=r"ClusterTimeout.*worker:0"):
        tf_cluster.run(take, 0.2, on="worker:1")
    (waiter,) = tf_cluster.submit(take, 60, on="worker:1")
    tf_cluster["worker:0"].kill()
    assert waiter.result(30) == "worker:1"


def use(task, size):
    try:
        variable = task.state.get(size) or task.state.setdefault(
            size, task.variable(f"v{size}", np.zeros(size))
        )
        variable.assign_add(1)
        return variable.read().max()
    except tfcluster.PeerLost as error:
        return error


@pytest.mark.parametrize("transport", ["auto", "grpc"])
def test_a_frozen_dead_or_restarted_ps_is_named(tf_cluster_factory, transport):
    with tf_cluster_factory(ps=2, worker=2, transport=transport, timeouts={"sync": 4}) as cluster:
        assert cluster.run(use, 100_000, on="worker:0") == [1]
        cluster["ps:1"].pause()
        (frozen,) = cluster.run(use, 100_000, on="worker:0")
        assert (frozen.task, "did not answer" in str(frozen)) == ("ps:1", True)

        (call,) = cluster.submit(use, 100_000, on="worker:0")
        cluster["ps:1"].kill()
        dead = call.result(2)
        assert dead.task == "ps:1"

        cluster["ps:1"].restart()
        for error in cluster.run(use, 100_000):
            assert (error.task, "was restarted" in str(error)) == ("ps:1", True)


def test_a_ps_that_is_restarted_before_any_use_has_lost_nothing(tf_cluster):
    tf_cluster["ps:0"].restart()
    assert tf_cluster.run(use, 1, on="worker:0") == [1]


@pytest.mark.tfcluster(worker=1, restarts=1)
def test_a_restart_of_the_whole_cluster_starts_with_clean_state(tf_cluster):
    assert tf_cluster.run(use, 1) == [1]
    with pytest.raises(tfcluster.TaskFailed):
        tf_cluster.run(lambda task: sys.modules["os"]._exit(1))
    assert tf_cluster.run(use, 1, timeout=60) == [1]


def test_servers_with_op_determinism_take_every_kind_of_step(tf_cluster_factory, tmp_path):
    def be_deterministic(task):
        import tensorflow as tf

        tf.config.experimental.enable_op_determinism()

    def use(task):
        counter = task.variable("counter", 0)
        table = task.variable("table", shape=(1000, 1000), dtype="float32")
        with task.lock("l"):
            counter.assign_add(1)
        table.assign_add(1)
        table.scatter_add([0, 0, 999], 1)
        task.barrier("added", via="server").wait()
        task.restore(task.save(tmp_path))
        return int(counter.read()), table.gather([0, 1, 999])[:, 0].tolist()

    with tf_cluster_factory(ps=2, worker=1) as cluster:
        cluster.run(be_deterministic, on=["ps", "worker"])
        assert cluster.run(use) == [(1, [3, 1, 2])]


CHILD_HOLDS_LOCK = """
    import multiprocessing, tfcluster

    def hold(task, holding):
        with (task or tfcluster.current_task()).lock("l"):
            if os.fork() == 0:  # a grandchild that outlives it must not hide its death
                os.close(task_is_alive)
                os.read(task_has_ended, 1)
                os._exit(0)
            holding.set()
            signal.pause()

    if __name__ == "__main__":
        task, context = tfcluster.current_task(), multiprocessing.get_context("fork")
        task_has_ended, task_is_alive = os.pipe()
        for handle in task, None:
            holding = context.Event()
            child = context.Process(target=hold, args=[handle, holding])
            child.start()
            assert holding.wait(60), "the lock of the child before was not freed"
            child.kill()
        with task.lock("l", 60):
            print("free")
"""


def test_a_lock_passes_on_when_a_child_process_that_holds_it_is_killed(
    tf_cluster_factory, script, tmp_path
):
    job = {"command": script(CHILD_HOLDS_LOCK), "preload": True}
    with tf_cluster_factory(ps=1, worker=job, workdir=tmp_path) as cluster:
        cluster.wait(120)
        assert "free\n" in cluster["worker:0"].logs()


def test_a_fork_of_a_task_with_a_server_is_refused_at_once(tf_cluster):
    def fork(task):
        if (child := os.fork()) == 0:
            try:
                tfcluster.current_task().variable("v", 0)
            except tfcluster.TFClusterError as error:
                os._exit(7 if "in a fork" in str(error) else 1)
            finally:
                os._exit(1)  # the child must never go on as a second copy of the task
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert tf_cluster.run(fork, on="worker:0", timeout=60) == [7]
