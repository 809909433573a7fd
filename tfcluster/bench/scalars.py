"""Results as TensorBoard scalars."""

import os
from pathlib import Path

from tfcluster.bench.destinations import check_folder
from tfcluster.bench.result import Result, Row
from tfcluster.bench.units import parameter


def write_scalars(result: Result, logdir: str | os.PathLike[str]) -> None:
    """Writes a run for each contender, a tag for each metric and case, and a step per sample.

    This imports TensorFlow. Its version 1 writer needs no TensorBoard to be installed.
    """
    check_folder(Path(logdir))
    import tensorflow as tf

    v1 = tf.compat.v1
    # The time is in the name, or TensorBoard would draw two results as one curve.
    folder = Path(logdir, f"{result.benchmark}-{result.created[:19].replace(':', '')}")
    for contender in dict.fromkeys(row.contender for row in result.rows):
        with tf.Graph().as_default(), v1.summary.FileWriter(str(folder / contender)) as writer:
            for row in result.select(contender=contender):
                for step, sample in enumerate(row.samples):
                    value = v1.Summary.Value(tag=_tag(row), simple_value=sample)
                    writer.add_summary(v1.Summary(value=[value]), step)


def _tag(row: Row) -> str:
    case = ",".join(f"{key}={parameter(key, value)}" for key, value in row.case.items())
    return "/".join(filter(None, [row.metric, case.replace(" ", "")]))
