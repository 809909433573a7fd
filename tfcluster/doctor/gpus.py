"""Whether a task that asks for a GPU can compute on one."""

import os
from typing import TYPE_CHECKING

from tfcluster.agent.gpus.nvml import Gpu, NoBindings, NoDriver, read_inventory
from tfcluster.agent.gpus.visible import visible_gpus
from tfcluster.doctor.finding import Finding
from tfcluster.doctor.trial import launch_quietly, summarize_error
from tfcluster.errors import LaunchError, TFClusterError

if TYPE_CHECKING:
    from tfcluster.task.handle import Task

_CUDA_ADVICE = (
    "Run `pip install 'tensorflow[and-cuda]'`, and see that the driver is new enough for its CUDA."
)


def check_gpus(timeout: float | None) -> Finding:
    """Without `timeout`, only the driver is asked."""
    try:
        gpus, notes = visible_gpus(read_inventory(os.environ), os.environ)
    except NoDriver:
        return Finding("ok", "There is no NVIDIA driver, so no job can ask for `gpus`.")
    except NoBindings as error:
        return Finding("warning", "There is a driver, but no job can ask for `gpus`.", str(error))
    except LaunchError as error:
        return Finding("problem", "A job that asks for `gpus` would fail.", str(error))
    if not gpus:
        text = " ".join(["There is an NVIDIA driver, but no GPU to give to a task.", *notes])
        return Finding("warning", text, "Compare CUDA_VISIBLE_DEVICES with `nvidia-smi -L`.")
    listing = "\n".join([*map(_describe, gpus), *notes])
    if timeout is None:
        return Finding("skipped", f"Trying a GPU needs a cluster that works.\n{listing}")
    try:
        # A fraction of a GPU, so that it takes little memory from the jobs that are running.
        with launch_quietly(timeout, worker={"gpus": 0.1, "server": False}) as cluster:
            (used,) = cluster.run(_multiply, timeout=timeout)
    except TFClusterError as error:
        return Finding("problem", f"{summarize_error(error)}\n{listing}", _CUDA_ADVICE)
    if used is None:
        return Finding("problem", f"TensorFlow sees no GPU of these:\n{listing}", _CUDA_ADVICE)
    return Finding("ok", f"A task computed on GPU {used}.\n{listing}")


def _describe(gpu: Gpu) -> str:
    free = "" if gpu.free is None else f", {gpu.free / 1e9:.1f} GB free"
    return f"GPU {gpu.label}: {gpu.model}{free}"


def _multiply(task: "Task") -> str | None:
    """Returns the GPU that did it."""
    import tensorflow as tf

    if not tf.config.list_physical_devices("GPU"):
        return None
    tf.config.set_soft_device_placement(False)
    with tf.device("/GPU:0"):
        product = tf.matmul(tf.ones((8, 8)), tf.ones((8, 8))).numpy()
    if (product != 8).any():
        raise ArithmeticError("the GPU multiplied two matrices wrongly")
    return os.environ["TFCLUSTER_GPUS"]
