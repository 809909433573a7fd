"""What tasks inherit from a fork server that has imported all that Keras can find."""

import os

import psutil
import pytest
from compiling import compile_library
from programs import ROOT


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """The folder of a CUDA driver that lists each process that starts it in `starters`."""
    folder = tmp_path_factory.mktemp("cuda")
    compile_library((ROOT / "tests/fake_cuda.c").read_text(), folder / "libcuda.so.1")
    return folder


@pytest.fixture(scope="module")
def cluster(tf_cluster_factory, driver):
    env = {
        "TEST_FULL_IMPORT": "1",
        "LD_LIBRARY_PATH": str(driver),  # which also gives the cluster a new fork server
        "FAKE_CUDA_STARTERS": str(driver / "starters"),
    }
    jobs = {"ps": 1, "worker": {"replicas": 2, "threads": 1}, "chief": {"threads": 2}}
    with tf_cluster_factory(**jobs, env=env) as cluster:
        yield cluster


def test_forked_tasks_share_one_import_and_no_random_numbers(cluster):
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

    for draws in zip(*cluster.run(draw, on=["chief", "worker"]), strict=True):
        assert len(set(draws)) == 3
    assert len({psutil.Process(task.pid).ppid() for task in cluster}) == 1


def test_each_job_gets_its_own_number_of_threads_after_the_fork(cluster):
    def threads(task):
        import threadpoolctl

        pools = threadpoolctl.threadpool_info()
        blas = {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}
        return blas, os.environ["TF_NUM_INTRAOP_THREADS"]

    assert cluster.run(threads, on=["worker:0", "chief"]) == [({1}, "1"), ({2}, "2")]


def test_cuda_is_not_started_before_the_fork(cluster, driver):
    """A child cannot use CUDA if its parent has started it."""

    def ask_for_gpus(task):
        import tensorflow as tf

        tf.config.list_physical_devices("GPU")
        return tf.test.is_built_with_cuda()

    if not all(cluster.run(ask_for_gpus, on=[task.name for task in cluster])):
        pytest.skip("this TensorFlow is built without CUDA")
    starters = set(map(int, (driver / "starters").read_text().split()))
    assert starters == {task.pid for task in cluster}
