import json
import os
import sys

import psutil
import pytest
from compiling import compile_library
from programs import ROOT
from waiting import until

import tfcluster

DESCRIBE = """
    import atexit, threading
    print(json.dumps({
        "argv": sys.argv, "name": __name__, "path": sys.path[0], "cwd": os.getcwd(),
        "file": globals().get("__file__"), "main": sys.modules["__main__"].__dict__ is globals(),
        "pythonpath": os.environ.get("PYTHONPATH"), "stdin": sys.stdin.read(),
        "term": repr(signal.getsignal(signal.SIGTERM)), "leader": os.getsid(0) == os.getpid(),
    }))
    print("tensorflow" in sys.modules)
    atexit.register(print, "exit handler")
    threading.Timer(0.05, print, ["thread"]).start()
"""


@pytest.mark.parametrize("form", ["script", "module", "code"])
def test_a_preloaded_command_sees_what_a_fresh_one_does(tf_cluster_factory, script, tmp_path, form):
    script(DESCRIBE)
    code = (tmp_path / "script.py").read_text()
    words = {"script": ["script.py"], "module": ["-m", "script"], "code": ["-c", code]}[form]
    job = {"command": ["python", "-u", *words, "a b", "-x"]}
    with tf_cluster_factory(
        fresh=job, forked={**job, "preload": True}, workdir=tmp_path
    ) as cluster:
        cluster.wait()
    fresh, forked = (task.logs().splitlines()[-4:] for task in cluster)
    assert json.loads(forked[0]) == json.loads(fresh[0])
    assert fresh[1:] == ["False", "thread", "exit handler"]
    assert forked[1:] == ["True", "thread", "exit handler"]


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        (["-c", "import sys; sys.exit(7)"], 7, "exited with code 7"),
        (["-c", "1 / 0"], 1, 'last):\n      File "<string>", line 1, in <module>\n'),
        (["-c", "def"], 1, "SyntaxError"),
        (["missing.py"], 2, "can't open file"),
        (["-m", "missing"], 1, "No module named missing"),
    ],
)
def test_a_preloaded_command_fails_as_python_does(tf_cluster_factory, words, code, text):
    with tf_cluster_factory(worker={"command": ["python", *words], "preload": True}) as cluster:
        with pytest.raises(tfcluster.TaskFailed) as caught:
            cluster.wait()
        assert (caught.value.task, caught.value.exit_code) == ("worker:0", code)
        assert text in str(caught.value)


@pytest.mark.tfcluster(ps=1, worker=3)
def test_forked_tasks_share_one_import_and_no_random_numbers(tf_cluster):
    def draw(task):
        import random

        import keras
        import numpy as np
        import tensorflow as tf

        tensors = [tf.random.uniform([4]), keras.random.uniform([4])]
        tensors += [
            tf.random.get_global_generator().uniform([4]),
            keras.layers.Dense(4)(tf.ones([1, 1])),
        ]
        return [random.random(), np.random.rand(), *(t.numpy().tobytes() for t in tensors)]

    for draws in zip(*tf_cluster.run(draw), strict=True):
        assert len(set(draws)) == 3
    assert len({psutil.Process(task.pid).ppid() for task in tf_cluster}) == 1


def test_jobs_get_their_own_values_of_what_is_read_at_import(tf_cluster_factory):
    def settings(task):
        import os

        import tensorflow as tf
        import threadpoolctl

        blas = {
            p["num_threads"] for p in threadpoolctl.threadpool_info() if p["user_api"] == "blas"
        }
        threads = (
            len(tf.config.list_physical_devices("CPU")) and os.environ["TF_NUM_INTRAOP_THREADS"]
        )
        return sys.flags.no_user_site, os.environ.get("BATCH"), blas, threads

    jobs = {
        "worker": {"threads": 1},
        "late": {"env": {"BATCH": 64}, "threads": 2},
        "early": {"env": {"TF_CPP_MIN_LOG_LEVEL": 3, "PYTHONNOUSERSITE": 1}, "threads": 1},
    }
    with tf_cluster_factory(**jobs) as cluster:
        assert cluster.run(settings, on=list(jobs)) == [
            (0, None, {1}, "1"),
            (0, "64", {2}, "2"),
            (1, None, {1}, "1"),
        ]
        worker, late, early = (psutil.Process(task.pid).parent() for task in cluster)
        assert worker == late != early
        assert early.environ()["TF_CPP_MIN_LOG_LEVEL"] == "3"

        early.kill()
        until(lambda: cluster.closed)
        with pytest.raises(tfcluster.TaskFailed, match="died with its fork server"):
            cluster.run(settings)


def test_cuda_is_not_started_before_the_fork(tf_cluster_factory, tmp_path):
    """A child cannot use CUDA if its parent has started it."""

    def ask_for_gpus(task):
        import tensorflow as tf

        tf.config.list_physical_devices("GPU")
        return os.getpid() if tf.test.is_built_with_cuda() else None

    compile_library((ROOT / "tests/fake_cuda.c").read_text(), tmp_path / "libcuda.so.1")
    starters = tmp_path / "starters"
    env = {"LD_LIBRARY_PATH": str(tmp_path), "FAKE_CUDA_STARTERS": str(starters)}
    with tf_cluster_factory(worker=2, env=env) as cluster:
        pids = set(cluster.run(ask_for_gpus))
    if pids == {None}:
        pytest.skip("this TensorFlow is built without CUDA")
    assert set(map(int, starters.read_text().split())) == pids
