"""Runs one script under tfcluster and under plain Keras, and compares what they return."""

import contextlib
import logging
from functools import partial
from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from packaging.version import Version

needs_a_right_reference = pytest.mark.skipif(
    Version(metadata.version("keras")) < Version("3.16"),
    reason="older Keras steps its optimizer once more when data of unknown length ends, and "
    "weights the logged loss of each output by batches, not by rows",
)


def members(count):
    return [f"worker:{index}" for index in range(count)]


def outcome(task, script, among, *args):
    """The script's first argument has `fit`, `evaluate` and `predict`, and the worker's `rank`."""
    import keras

    import tfcluster.keras
    from tfcluster.keras import notices

    methods = {
        name: partial(getattr(tfcluster.keras, name), among=among, verbose=0)
        if among
        else partial(getattr(keras.Model, name), verbose=0)
        for name in ("fit", "evaluate", "predict")
    }
    rank = task.index if among else 0
    with mock.patch("gc.collect"):  # which would take longer than most scripts
        keras.backend.clear_session()
    keras.utils.set_random_seed(rank)  # so the workers' models differ until the first one's wins
    notices._said.clear()
    with logged() as said:
        try:
            result = script(SimpleNamespace(**methods, rank=rank, task=task), *args)
        except Exception as error:
            if not getattr(script, "fails", False):
                raise
            result = error
    return SimpleNamespace(result=_plain(result), said=said)


def fails(script):
    """Its error is its result."""
    script.fails = True
    return script


@contextlib.contextmanager
def logged():
    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("tfcluster").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("tfcluster").removeHandler(handler)


def on_workers(cluster, count, script, *args):
    return cluster.run(outcome, script, members(count), *args, on=members(count), timeout=200)


def assert_as_one_process(cluster, count, script, *args, tolerance=2e-5, says=()):
    """All workers get the same bits, which are close to plain Keras's. Returns that result."""
    (plain,) = cluster.submit(outcome, script, None, *args, on="plain")
    first, *others = on_workers(cluster, count, script, *args)
    for other in others:
        np.testing.assert_equal(other.result, first.result)
    assert_close(first.result, plain.result(200).result, tolerance)
    said = [text for each in (first, *others) for text in each.said if "has waited" not in text]
    assert len(said) == len(says), said
    assert all(part in text for part, text in zip(says, said, strict=True)), said
    return first.result


def assert_close(found, expected, tolerance, path="result"):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), path
        for key in expected:
            assert_close(found[key], expected[key], tolerance, f"{path}[{key!r}]")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_close(*pair, tolerance, f"{path}[{index}]")
    elif np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=path)
    else:
        np.testing.assert_equal(found, expected, err_msg=path)


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    if hasattr(value, "get_weights"):
        return value.get_weights()
    if hasattr(value, "epoch"):
        return _plain({**value.history, "epoch": value.epoch})
    return value.numpy() if hasattr(value, "numpy") else value
