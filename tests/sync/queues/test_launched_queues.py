"""Queues on a cluster of our own launcher, and in tasks that have only TF_CONFIG."""

import subprocess
import sys

import pytest
from tracing.traces import named, read_trace
from waiting import until

import tfcluster
from tfcluster.client.control import ControlClient

BY_HAND = """
    for name in [name for name in os.environ if name.startswith("TFCLUSTER_")]:
        del os.environ[name]
    import tfcluster
    task = tfcluster.current_task()
    queue = task.queue("numbers", capacity=2)
    if task.is_chief:
        print("got", list(queue))
    else:
        for number in range(5):
            queue.put(number)
        queue.close()
"""


@pytest.fixture(scope="module")
def cluster(tf_cluster_factory):
    with tf_cluster_factory(ps=1, worker={"replicas": 2, "server": False}) as cluster:
        yield cluster


def test_status_and_timelines_show_whom_a_consumer_waits_for(cluster, tmp_path):
    def consume(task):
        with task.trace(tmp_path / "trace.json"):
            return list(task.queue("slow"))

    def waits():
        with ControlClient(cluster.name) as control:
            return control.ask("status")["tasks"]["worker:0"]["waiting_for"]

    cluster.run(lambda task: task.queue("slow").put("a"), on="worker:1")
    (consumer,) = cluster.submit(consume, on="worker:0")
    (wait,) = until(lambda: [wait for wait in waits() if "queue" in wait])
    assert wait.startswith("item from queue slow, ")
    assert wait.endswith(" s, filled by worker:1")
    cluster.run(lambda task: task.queue("slow").close(), on="worker:1")
    assert consumer.result(60) == ["a"]
    slices = read_trace(tmp_path / "trace.json")
    assert len(named(slices, "get slow", "worker:0")) == 2
    assert named(slices, "waiting for item from queue slow")[0].detail == "filled by worker:1"


def test_a_timeout_is_blamed_on_the_producer(cluster):
    cluster.run(lambda task: task.queue("stalled").put("a"), on="worker:1")
    with pytest.raises(tfcluster.TaskFailed) as failure:
        cluster.run(lambda task: [task.queue("stalled").get(0) for _ in "ab"], on="worker:0")
    assert "it is empty, and worker:1 did not put an item" in str(failure.value)
    assert failure.value.task == "worker:1"


def test_a_restore_leaves_a_queue_as_it_is(cluster, tmp_path):
    def scenario(task):
        queue = task.queue("unsaved")
        task.variable("saved", 0)
        queue.put("before")
        task.save(tmp_path)
        queue.get()
        queue.put("after")
        task.restore(tmp_path)
        return queue.get(), len(queue)

    assert cluster.run(scenario, on="worker:0") == [("after", 0)]


def test_a_connection_has_queues(cluster):
    def visit(task, name):
        with tfcluster.connect(name) as connection:
            connection.queue("visited", 1).put("hello")
        return task.queue("visited", 1).get()

    assert cluster.run(visit, cluster.name, on="worker:0") == ["hello"]


def test_the_launching_process_hands_out_work(cluster):
    """It closes the cluster, so it is the last to use it."""

    def work(task):
        for number in task.queue("work", 2):
            task.variable("total").assign_add(number)

    total, queue = cluster.variable("total", 0), cluster.queue("work", 2)
    workers = cluster.submit(work)
    for number in range(10):
        queue.put(number)
    queue.close()
    assert [worker.result(60) for worker in workers] == [None, None]
    assert total.read() == 45
    cluster.close()
    with pytest.raises(tfcluster.Abandoned):
        len(queue)
    with pytest.raises(tfcluster.LaunchError):
        cluster.queue("work", 2)


def test_tf_config_is_enough_even_without_a_ps(tf_cluster_factory, script, tmp_path):
    job = {"replicas": 2, "command": script(BY_HAND), "preload": True}
    with tf_cluster_factory(worker=job, workdir=tmp_path) as cluster:
        cluster.wait(120)
    assert "got [0, 1, 2, 3, 4]" in cluster["worker:0"].logs()


def test_the_names_import_no_tensorflow():
    code = (
        "from tfcluster import Queue, QueueClosed; import sys; print('tensorflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
