"""The settings of a model that are in no variable, in a form that workers can compare."""

import contextlib
import dis
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfcluster.keras import inspection, internals, tensors

Description = list[tuple[str, dict[str, Any]]]
"""What to call each part, and its settings. Names are not compared, since Keras numbers them."""

# These are copied, only matter to the first weights, or differ from one process to the next.
_IGNORED = ("name", "seed", "vocabulary", "idf_weights", "initializer", "shared_object_id")
_NESTED = ("layer", "layers", "cell", "cells", "function", "build_config", "learning_rate")


def describe_layers(model: Any) -> Description:
    return [(f'layer "{layer.name}"', _of_layer(layer)) for layer in internals.layers_of(model)]


def describe_adapted(model: Any) -> Description:
    """The layers that take settings from data."""
    pairs = zip(internals.layers_of(model), describe_layers(model), strict=True)
    return [described for layer, described in pairs if hasattr(layer, "adapt")]


def describe_training(model: Any) -> Description:
    """What was given to `compile`."""
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    schedule = _config(optimizer).get("learning_rate")
    settings = {"schedule": schedule} if isinstance(schedule, dict) else {}
    losses = keras.tree.flatten(getattr(model, "loss", None))
    return [
        ("the optimizer", _flat({**_of_object(optimizer), **settings})),
        ("the loss", _flat({str(index): _of_object(each) for index, each in enumerate(losses)})),
    ]


def first_difference(ours: Description, theirs: Description, us: str, them: str) -> str | None:
    for own, other in itertools.zip_longest(ours, theirs):
        if own is None or other is None:
            label, task = (own[0], us) if own else (other[0], them)
            return f"only {task} has {label}"
        for key in {**other[1], **own[1]}:
            here, there = own[1].get(key), other[1].get(key)
            if repr(here) != repr(there):
                return f"{key} of {own[0]} is {here!r:.80} on {us}, but {there!r:.80} on {them}"
    return None


def _of_layer(layer: Any) -> dict[str, Any]:
    is_model = isinstance(layer, keras.Model)
    settings = {} if is_model else _flat(_config(layer))
    if not inspection.is_stock(type(layer)):
        # A custom layer may be told its worker or its log's path, but no number may differ.
        settings = {key: value for key, value in settings.items() if isinstance(value, float)}
        results = _assigned_by_call(layer)
        for name, value in vars(layer).items():
            is_array = isinstance(value, (np.ndarray, tf.Tensor))
            if is_array and name not in results and not tf.is_symbolic_tensor(value):
                settings[f"the checksum of {name}"] = tensors.array_digest(value)
    return {"the class": type(layer).__name__, "trainable": layer.trainable, **settings}


def _assigned_by_call(layer: Any) -> set[str]:
    """Such as the latest attention scores, which are a result and no setting."""
    call = inspect.unwrap(type(layer).call)
    code = dis.get_instructions(call) if inspect.isfunction(call) else ()
    return {each.argval for each in code if each.opname == "STORE_ATTR"}


def _of_object(each: Any) -> dict[str, Any]:
    name = each if isinstance(each, str) else getattr(each, "__name__", type(each).__name__)
    return {"the class": name, **(_config(each) if inspection.is_stock(type(each)) else {})}


def _config(each: Any) -> dict[str, Any]:
    with contextlib.suppress(Exception):  # a custom class need not be serializable
        return dict(each.get_config())
    return {}


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    return dict(_plain_items(config, ""))


def _plain_items(config: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if key in _NESTED or any(word in str(key) for word in _IGNORED):
            continue
        if isinstance(value, dict):
            yield from _plain_items(value, f"{prefix}{key}.")
        elif isinstance(value, (list, tuple, np.ndarray, np.generic)):
            if (array := np.array(value, dtype=object)).size and _is_plain(array.flat[0]):
                yield f"{prefix}{key}", repr(array.tolist())
        elif _is_plain(value):
            yield f"{prefix}{key}", value


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, (int, float, str, np.generic))
