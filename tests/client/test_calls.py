import concurrent.futures
import dataclasses
import functools
import importlib
import linecache
import os
import signal
import threading
import time
import types

import numpy as np
import pytest
from effort import scaled
from waiting import until

import tfcluster

LOCK = threading.Lock()


@dataclasses.dataclass
class Point:
    x: int


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def name(task):
    return task.name


def sleep(task):
    time.sleep(600)


@pytest.fixture(scope="module")
def cluster(tf_cluster_factory):
    with tf_cluster_factory(chief=1, worker=2, ps=1, evaluator=1) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("on", "names"),
    [
        ("worker", ["worker:0", "worker:1"]),
        ("ps:0", ["ps:0"]),
        (["worker:1", "chief", "worker"], ["worker:1", "chief:0", "worker:0"]),
        ([], []),
    ],
)
def test_on_takes_jobs_and_tasks(cluster, on, names):
    assert cluster.run(name, on=on) == names


def test_wrong_arguments_are_refused(cluster):
    with pytest.raises(tfcluster.SpecError, match=r"'worker:2' is no job or task.*worker \(2\)"):
        cluster.run(name, on="worker:2")
    with pytest.raises(TypeError, match="must be a function"):
        cluster.run("name")
    with pytest.raises(ValueError, match="timeout"):
        cluster.run(name, timeout=-1)
    with pytest.raises(KeyError, match="worker:0"):
        cluster["worker"]


def test_results_come_in_task_order_whoever_finishes_first(cluster):
    def late_first(task, base, *, step):
        time.sleep(0.1 if task.index == 0 else 0)
        return base + step * task.index or None

    assert cluster.run(late_first, 0, step=5) == [None, 5]
    futures = cluster.submit(late_first, 1, step=5)
    assert all(isinstance(future, concurrent.futures.Future) for future in futures)
    assert [future.result(30) for future in futures] == [1, 6]


def test_a_task_knows_who_it_is(cluster):
    def identity(task):
        assert task is tfcluster.current_task()
        return task.job, task.index, task.is_chief, task.rank, task.world_size, task.attempt

    assert cluster.run(identity, on=["chief", "worker:1", "ps"]) == [
        ("chief", 0, True, 0, 3, 0),
        ("worker", 1, False, 2, 3, 0),
        ("ps", 0, False, None, 3, 0),
    ]
    assert cluster.run(lambda task: task.cluster_spec, on="evaluator") == [cluster.cluster_spec]
    assert cluster.run(lambda task: os.getpid(), on="ps") == [cluster["ps:0"].pid]
    assert [cluster["ps:0"].address] == cluster.cluster_spec["ps"]


def test_state_lasts_between_calls_which_run_in_order(cluster):
    for number in range(20):
        cluster.submit(lambda task, n: task.state.setdefault("seen", []).append(n), number)
    assert cluster.run(lambda task: task.state["seen"]) == [list(range(20))] * 2


def test_closures_and_classes_of_a_test_module_travel_both_ways(cluster):
    offset = Point(10)
    assert cluster.run(lambda task: Point(offset.x + task.index)) == [Point(10), Point(11)]


def test_a_module_beside_the_caller_is_imported_and_keeps_its_globals(
    cluster, tmp_path, monkeypatch
):
    (tmp_path / "beside.py").write_text(
        "seen = []\ndef note(task): seen.append(1); return len(seen)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    note = importlib.import_module("beside").note
    assert [cluster.run(note, on="ps"), cluster.run(note, on="ps")] == [[1], [2]]


def test_a_function_from_a_notebook_cell_keeps_its_source(cluster, monkeypatch):
    source, cell = "def divide(task):\n    return 1 / 0  # in the cell\n", {"__name__": "__main__"}
    entry = (len(source), None, source.splitlines(True), "<cell-3>")
    monkeypatch.setitem(linecache.cache, "<cell-3>", entry)
    exec(compile(source, "<cell-3>", "exec"), cell)
    with pytest.raises(tfcluster.TaskFailed, match="return 1 / 0  # in the cell"):
        cluster.run(cell["divide"])


def test_tensors_arrive_as_arrays_and_autograph_finds_the_source(cluster):
    def tensors(task):
        import tensorflow as tf

        @tf.function
        def absolute(x):
            if x < 0:
                x = -x
            return x

        return {"nested": [absolute(tf.constant(-2.0)), tf.Variable([1, 2])]}

    scalar, vector = cluster.run(tensors, on="worker:0")[0]["nested"]
    assert (type(scalar), type(vector)) == (np.ndarray, np.ndarray)
    assert (scalar.tolist(), vector.tolist()) == (2.0, [1, 2])


def test_a_huge_result_comes_back_and_large_arguments_go_out(cluster):
    size = scaled(2**24, 2**27)  # 128 MB, or a gigabyte
    (array,) = cluster.run(lambda task: np.arange(size, dtype=np.int64), on="worker:0")
    assert (array.nbytes, array.flags.writeable) == (8 * size, True)
    assert np.array_equal(array[::4099], np.arange(0, size, 4099))
    part = array[: 2**22]
    assert cluster.run(lambda task, part: int(part.sum()), part) == [int(part.sum())] * 2


@pytest.mark.parametrize("error", [ValueError("no data"), SystemExit(3), KeyboardInterrupt()])
def test_the_first_failure_is_raised_at_once_and_the_cluster_stays_usable(cluster, error):
    def work(task):
        if task.index == 1:
            raise error
        sleep(task)

    with pytest.raises(tfcluster.TaskFailed) as caught:
        cluster.run(work, timeout=60)
    assert (caught.value.task, caught.value.exit_code) == ("worker:1", None)
    assert str(caught.value).startswith(f"worker:1 raised {type(error).__name__}")
    assert f'{__file__}", line' in str(caught.value)
    assert "in work\n    raise error" in str(caught.value)
    assert cluster.run(name, timeout=60) == ["worker:0", "worker:1"]


def test_a_failure_is_blamed_and_not_the_barrier_that_it_broke(cluster):
    def work(task, fail):
        assert not (fail and task.index == 1)
        return task.gather("b", fail, among="worker")

    for _ in range(30):
        with pytest.raises(tfcluster.TaskFailed, match=r"^worker:1 raised AssertionError"):
            cluster.run(work, True)
        assert cluster.run(work, False, timeout=60) == [[False, False]] * 2


def test_a_timeout_holds_after_a_signal_handler_that_outlasts_it(cluster):
    before = signal.signal(signal.SIGUSR1, lambda *_: time.sleep(1))
    timer = threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    timer.start()
    try:
        with pytest.raises(tfcluster.ClusterTimeout):
            cluster.run(sleep, timeout=1)
    finally:
        timer.cancel()
        timer.join()  # without the handler, its signal would kill pytest
        signal.signal(signal.SIGUSR1, before)


def test_a_timeout_has_the_stacks_of_those_still_running(cluster):
    with pytest.raises(tfcluster.ClusterTimeout) as caught:
        cluster.run(lambda task: task.index and sleep(task), timeout=1)
    assert "was not done after 1 s on worker:1.\nStack of worker:1:" in str(caught.value)
    assert "in sleep\n    time.sleep(600)" in str(caught.value)
    assert cluster.run(name, timeout=60) == ["worker:0", "worker:1"]


def test_what_cannot_be_pickled_is_named(cluster):
    numbers = (n for n in range(3))
    for call, culprit in [
        ((name, 1, {"key": LOCK}), "argument 2 is or holds a _thread.lock"),
        ((lambda task: LOCK,), 'the global "LOCK" is or holds a _thread.lock'),
        ((lambda task: numbers,), 'its variable "numbers" is or holds a generator'),
    ]:
        with pytest.raises(tfcluster.NotPicklable, match=culprit):
            cluster.submit(*call)
    with pytest.raises(tfcluster.TaskFailed, match=r"The result is or holds a _thread\.lock"):
        cluster.run(lambda task: [threading.Lock()])


def test_a_result_that_cannot_be_unpickled_fails_only_its_call(cluster):
    class Bomb:
        def __reduce__(self):
            return importlib.import_module, ("only_on_the_task",)

    with pytest.raises(tfcluster.TaskFailed, match=r"cannot be read here.*only_on_the_task"):
        cluster.run(lambda task: Bomb())
    assert cluster.run(name, on="ps") == ["ps:0"]


def test_what_a_function_prints_is_in_the_log_when_it_returns(cluster):
    for number in range(50):
        cluster.run(lambda task, number: print("line", number), number, on="ps")
        assert cluster["ps:0"].logs().endswith(f"line {number}\n")


def test_many_threads_call_at_once(cluster):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: cluster.run(lambda task: n), range(200)))
    assert results == [[n, n] for n in range(200)]


def test_a_session_reaches_the_ps_without_waiting_for_tasks_that_have_no_server(cluster):
    def through_the_ps(task):
        import tensorflow as tf

        with tf.Graph().as_default(), task.session() as session:
            with tf.device("/job:ps/task:0"):
                queue = tf.queue.FIFOQueue(1, tf.int32)
            session.run(queue.enqueue(7))
            value = session.run(queue.dequeue())
            with task.session(timeout=0.5) as hasty, pytest.raises(tf.errors.DeadlineExceededError):
                hasty.run(tf.queue.FIFOQueue(1, tf.int32).dequeue())
        return value

    assert cluster.run(through_the_ps, on="worker:0", timeout=60) == [7]


def test_cached_functions_and_properties_travel(cluster):
    class Holder:
        @functools.cached_property
        def value(self):
            return fibonacci(30)

    assert cluster.run(lambda task: Holder().value, on="ps") == [832040]


def test_a_test_module_travels_without_its_fixtures(cluster):
    helpers = types.ModuleType("helpers")
    vars(helpers).update({"__file__": __file__, "@pytest_ar": LOCK, "name": name})
    helpers.fixture = globals()["cluster"]
    assert cluster.run(lambda task: helpers.name(task), on="ps") == ["ps:0"]


def test_a_huge_error_message_is_cut(cluster):
    with pytest.raises(tfcluster.TaskFailed, match=r"KeyError") as caught:
        cluster.run(lambda task: {}["x" * 70_000_000], on="ps")
    assert len(str(caught.value)) < 200_000


def test_run_in_a_callback_is_refused_rather_than_stuck(cluster, tmp_path):
    outcome = concurrent.futures.Future()

    def callback(_):
        try:
            cluster.run(name)
        except RuntimeError as error:
            outcome.set_result(str(error))

    (call,) = cluster.submit(lambda task: until((tmp_path / "go").exists), on="ps")
    call.add_done_callback(callback)
    (tmp_path / "go").touch()
    assert "use submit" in outcome.result(60)
