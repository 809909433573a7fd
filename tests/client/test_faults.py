import os
import subprocess
import time

import psutil
import pytest
from waiting import until

import tfcluster


def name(task):
    return task.name


def test_kill_fails_the_tasks_calls_and_spares_the_cluster(tf_cluster):
    def start_child(task):
        return subprocess.Popen(["sleep", "600"], start_new_session=True).pid

    victim = tf_cluster["worker:1"]
    child = psutil.Process(tf_cluster.run(start_child, on="worker:1")[0])
    (call,) = tf_cluster.submit(lambda task: time.sleep(600), on="worker:1")
    victim.kill()
    assert not psutil.pid_exists(victim.pid)
    until(lambda: not child.is_running())
    error = call.exception(30)
    assert (error.task, error.exit_code, victim.exit_code) == ("worker:1", 137, 137)
    assert "worker:1 was killed by SIGKILL, on purpose" in str(error)
    with pytest.raises(tfcluster.TaskFailed, match=r"cluster\['worker:1'\].restart\(\)"):
        tf_cluster.run(name)
    victim.kill()
    assert tf_cluster.run(name, on=["ps", "worker:0"]) == ["ps:0", "worker:0"]


@pytest.mark.parametrize("before", ["kill", "pause", "resume"])
@pytest.mark.tfcluster(ps=1)
def test_restart_gives_a_new_process_on_the_same_address(tf_cluster, before):
    ps = tf_cluster["ps:0"]
    pid = ps.pid
    tf_cluster.run(lambda task: task.state.update(old=print("first life")), on="ps")
    getattr(ps, before)()
    ps.restart()
    assert ps.pid != pid
    facts = tf_cluster.run(lambda task: (task.attempt, task.state, task.server.target), on="ps")
    assert facts == [(1, {}, f"grpc://{ps.address}")]
    assert "first life" in ps.logs()


@pytest.mark.tfcluster(worker=2)
def test_a_paused_task_answers_once_it_is_resumed(tf_cluster):
    worker = tf_cluster["worker:0"]
    worker.pause()
    assert psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED
    with pytest.raises(tfcluster.ClusterTimeout, match=r"worker:0 \(paused by SIGSTOP\)"):
        tf_cluster.run(name, timeout=0.5)
    worker.resume()
    assert tf_cluster.run(name, timeout=60) == ["worker:0", "worker:1"]
    worker.pause()  # and closing copes with that


@pytest.mark.tfcluster(worker=2)
def test_a_call_that_cannot_be_interrupted_is_named_by_the_next(tf_cluster):
    def block(task):
        import tensorflow as tf

        tf.queue.FIFOQueue(1, tf.int32).dequeue()

    with pytest.raises(tfcluster.ClusterTimeout, match="in dequeue"):
        tf_cluster.run(block, on="worker:0", timeout=3)
    with pytest.raises(tfcluster.ClusterTimeout, match="worker:0 is still in an earlier call"):
        tf_cluster.run(name, timeout=0.5)
    tf_cluster["worker:0"].restart()
    assert tf_cluster.run(name) == ["worker:0", "worker:1"]


def test_a_task_that_dies_of_itself_ends_the_cluster_and_is_blamed(tf_cluster):
    (bystander,) = tf_cluster.submit(lambda task: time.sleep(600), on="worker:1")
    tf_cluster.submit(lambda task: os._exit(3), on="ps")
    for wait in (
        lambda: tf_cluster.run(lambda task: time.sleep(600), on="worker:0"),
        lambda: bystander.result(60),
        lambda: until(lambda: tf_cluster.closed) and tf_cluster.run(name),
        tf_cluster["ps:0"].restart,
        tf_cluster.wait,
    ):
        with pytest.raises(tfcluster.TaskFailed, match="ps:0 exited with code 3") as caught:
            wait()
        assert (caught.value.task, caught.value.exit_code) == ("ps:0", 3)


@pytest.mark.tfcluster(worker={"restarts": 1})
def test_a_call_waits_for_a_task_that_is_restarting(tf_cluster):
    with pytest.raises(tfcluster.TaskFailed, match="exited with code 1"):
        tf_cluster.run(lambda task: os._exit(1))
    assert tf_cluster.run(lambda task: task.attempt, timeout=60) == [1]


@pytest.mark.tfcluster(worker={"command": "sh -c 'test $TFCLUSTER_ATTEMPT = 1 || exec sleep 600'"})
def test_faults_work_on_commands(tf_cluster):
    with pytest.raises(tfcluster.ClusterTimeout, match="Still waiting for worker:0"):
        tf_cluster.wait(0.1)
    with pytest.raises(tfcluster.SpecError, match="worker:0 runs a command"):
        tf_cluster.run(name)
    tf_cluster["worker:0"].kill()
    with pytest.raises(tfcluster.TaskFailed, match="SIGKILL, on purpose"):
        tf_cluster.wait()
    tf_cluster["worker:0"].restart()
    tf_cluster.wait(60)
    assert tf_cluster["worker:0"].exit_code == 0
