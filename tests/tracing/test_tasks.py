"""`task.trace`, and what a task tells of its waits, on one real cluster."""

import os
import re
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from programs import ROOT
from tracing.traces import named, read_trace, table
from waiting import until

from tfcluster.errors import SpecError
from tfcluster.sync import SharedState
from tfcluster.sync.operations.activity import current_waits
from tfcluster.tracing import recorder

WORKERS = ("worker:0", "worker:1")
DELAY = 0.2


@pytest.fixture(scope="module")
def cluster(tf_cluster_factory):
    with tf_cluster_factory(ps=2, worker=2) as cluster:
        yield cluster


def train(task, path):
    import tensorflow as tf

    @tf.function
    def square(x):
        return x @ x

    matrix = task.variable("matrix", np.ones((64, 64), "float32"))
    with tf.Graph().as_default() as graph:
        with tf.device("/job:ps/task:1"):
            noise = tf.random.normal([100, 100])
        with tf.device(f"/job:worker/task:{task.index}"):
            total = tf.reduce_sum(noise)
    session = task.session(graph)
    recorder.PERIOD = 600  # an op is missed if it runs while the profiler is being read
    with task.trace(path):
        matrix.assign_add(square(matrix.read()))
        tf.linalg.inv(tf.eye(50))
        session.run(total)
        task.barrier("ready").wait()


def contend_for_lock(task, path):
    """worker:1 holds a lock until worker:0 is seen waiting for it, and then for DELAY more."""
    with task.trace(path):
        if task.index == 1:
            with task.lock("report"):
                task.barrier("locked").wait()
                until(path.with_suffix(".blocked").exists)
                time.sleep(DELAY)
        else:
            task.barrier("locked").wait()

            def mark_blocked():
                until(lambda: any(wait.kind == "lock" for wait in current_waits()))
                path.with_suffix(".blocked").touch()

            threading.Thread(target=mark_blocked).start()
            with task.lock("report"):
                pass


@pytest.fixture(scope="module")
def traced(cluster, tmp_path_factory):
    path = tmp_path_factory.mktemp("traced") / "step é.json"
    cluster.run(train, path)
    until(lambda: any(f"Wrote {path}" in cluster[name].logs() for name in WORKERS))
    return SimpleNamespace(
        path=path, slices=read_trace(path), logs=[*map(cluster.__getitem__, WORKERS)]
    )


def test_tasks_share_one_file_with_a_lane_for_each_task_and_device(traced):
    lanes = {(each.task, each.lane) for each in traced.slices}
    assert {(task, "CPU:0") for task in ("ps:0", "ps:1", *WORKERS)} <= lanes
    assert {(task, "tfcluster MainThread") for task in WORKERS} <= lanes
    assert os.listdir(traced.path.parent) == [traced.path.name]


@pytest.mark.parametrize("task", WORKERS)
@pytest.mark.parametrize(
    ("name", "lane"),
    [
        ("MatrixInverse", "CPU:0"),
        ("MatMul", "CPU:0"),
        ("square", "tf.function"),
        ("pull matrix", "tfcluster MainThread"),
        ("push matrix", "tfcluster MainThread"),
        ("barrier ready", "tfcluster MainThread"),
    ],
)
def test_each_thing_that_a_worker_did_is_there_once(traced, task, name, lane):
    assert [each.lane for each in named(traced.slices, name, task)] == [lane]


def test_the_ops_of_a_ps_that_does_not_record_lie_within_the_pushes(traced):
    pushes, adds = named(traced.slices, "push matrix"), named(traced.slices, "AssignAddVariableOp")
    assert [add.task for add in adds] == ["ps:0"] * 2
    for push in pushes:
        assert any(push.start <= add.start and add.end <= push.end for add in adds)


def test_a_transfer_shows_where_it_ends_and_names_its_source(traced):
    assert len(named(traced.slices, "RandomStandardNormal", "ps:1")) == 2
    for task in WORKERS:
        (transfer,) = named(traced.slices, "RecvTensor", task)
        assert transfer.lane == "CPU:0 transfers"
        assert "from /job:ps/replica:0/task:1" in transfer.detail


def test_only_the_last_task_prints_the_summary(traced):
    (summary,) = [task.logs() for task in traced.logs if f"Wrote {traced.path}" in task.logs()]
    summary = summary[summary.index("Time by op") :]
    assert len(table(summary, "Time by op")) > 3
    assert ["push", "matrix"] in [row[:2] for row in table(summary, "Time in tfcluster")]


def test_the_example_in_the_manual(cluster, tmp_path):
    def run(task, code):
        os.chdir(tmp_path)
        exec(code, {})

    page = (ROOT / "docs/tracing.md").read_text()
    cluster.run(run, re.search(r"(?s)```python\n(.*?)```", page)[1])
    assert len(named(read_trace(tmp_path / "steps.json"), "barrier step")) == 10


def test_the_holder_of_a_lock_is_who_was_waited_for(cluster, tmp_path):
    path = tmp_path / "lock.json"
    cluster.run(contend_for_lock, path)
    slices = read_trace(path)
    waits = named(slices, "waiting for lock report", "worker:0")
    assert waits[0].detail == "held by worker:1"
    assert sum(wait.end - wait.start for wait in waits) >= DELAY * 1e6
    first, second = named(slices, "holding report")
    assert (first.task, second.task) == ("worker:1", "worker:0")


def test_a_host_whose_clock_is_an_hour_ahead_is_aligned(cluster, tmp_path):
    def meet(task, path):
        real, offset = time.time_ns, task._link.clock_offset
        if task.index:
            time.time_ns, task._link.clock_offset = lambda: real() + 3600 * 10**9, 3600.0
        try:
            with task.trace(path):
                task.barrier("noon").wait()
        finally:
            time.time_ns, task._link.clock_offset = real, offset

    cluster.run(meet, tmp_path / "t.json")
    first, second = named(read_trace(tmp_path / "t.json"), "barrier noon")
    assert first.start <= second.start <= first.end


def test_a_block_that_raises_leaves_its_trace_and_a_bad_path_runs_no_block(cluster, tmp_path):
    def fail(task, path):
        try:
            with task.trace(path):
                task.barrier("never").wait(0.01)
        except Exception as error:
            return error

    (error,) = cluster.run(fail, tmp_path / "missing/t.json", on="worker:0")
    assert isinstance(error, SpecError)
    assert "missing/t.json cannot be written" in str(error)
    (tmp_path / "t.json").write_text("not a trace")
    (error,) = cluster.run(fail, tmp_path / "t.json", on="worker:0")
    assert error.missing == ["worker:1"]
    (wait,) = named(read_trace(tmp_path / "t.json"), "barrier never")
    assert wait.detail == "BarrierTimeout"


def test_another_profiler_is_left_alone_and_the_summary_says_so(cluster, tmp_path):
    def profile(task):
        import tensorflow as tf

        tf.profiler.experimental.start(str(tmp_path / "theirs"))
        with task.trace(tmp_path / "t.json"):
            task.barrier("alone", among=task.name).wait()
        tf.profiler.experimental.stop()

    cluster.run(profile, on="worker:0")
    assert len(named(read_trace(tmp_path / "t.json"), "barrier alone")) == 1
    assert list(tmp_path.glob("theirs/**/*.xplane.pb"))
    until(lambda: "since another profiler was running" in cluster["worker:0"].logs())


def test_a_task_tells_what_each_of_its_threads_waits_for(cluster):
    def hold(task):
        task.state["lock"] = task.lock("held")
        task.state["lock"].__enter__()

    def lock(task):
        with task.lock("held"):
            pass

    def block(task):
        waits = [
            lambda: lock(task),
            lambda: task.variable("later"),
            lambda: task.barrier("epoch", via="server").wait(),
        ]
        task.state["threads"] = [threading.Thread(target=wait) for wait in waits]
        for thread in task.state["threads"]:
            thread.start()

        def known():
            waits = [wait for wait in current_waits() if wait.kind != "server"]
            return sum(bool(wait.tasks) for wait in waits) == 2 and len(waits) == 3 and waits

        return sorted(str(wait._replace(seconds=42)) for wait in until(known))

    def unblock(task):
        task.state["lock"].__exit__(None, None, None)
        task.variable("later", 0)
        task.barrier("epoch", via="server").wait()

    def finish(task):
        for thread in task.state["threads"]:
            thread.join()
        return current_waits()

    cluster.run(hold, on="worker:1")
    assert cluster.run(block, on="worker:0")[0] == [
        "barrier epoch, 42 s, missing worker:1",
        "lock held, 42 s, held by worker:1",
        "variable later, 42 s, nobody has created it",
    ]
    cluster.run(unblock, on="worker:1")
    assert cluster.run(finish, on="worker:0") == [[]]


def test_a_call_on_a_frozen_server_shows_as_a_wait(cluster):
    def read(task):
        thread = threading.Thread(target=task.state["variable"].read)
        thread.start()
        (wait,) = until(current_waits)
        return wait.kind, wait.tasks

    def open_(task):
        task.state["variable"] = task.variable("sharded", shape=[100_000], dtype="float32")

    cluster.run(open_, on="worker:0")
    cluster["ps:1"].pause()
    try:
        assert cluster.run(read, on="worker:0") == [("server", ("ps:0", "ps:1"))]
    finally:
        cluster["ps:1"].resume()


def test_held_bytes_are_counted_for_each_server(cluster):
    def grow(task):
        servers = {f"ps:{index}": at for index, at in enumerate(task.cluster_spec["ps"])}
        state = SharedState(servers, "visitor:0")
        before = state.held_bytes()
        task.variable("halved", shape=[1000, 100], dtype="float32")
        task.variable("whole", np.zeros(10, "int16"))
        after = state.held_bytes()
        state.close()
        return sorted(after[name] - before[name] for name in servers)

    assert cluster.run(grow, on="worker:0") == [[200_000, 200_020]]
