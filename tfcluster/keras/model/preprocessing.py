"""What `adapt` leaves outside a layer's variables: vocabularies, and Normalization's constants."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tfcluster.keras import internals

_LOOKUPS = keras.layers.StringLookup, keras.layers.IntegerLookup


def vocabularies(model: Any) -> list[Any]:
    """The words and the IDF weights of each lookup. A TextVectorization holds one of those."""
    return [_vocabulary(layer) for layer in lookups(model)]


def set_vocabularies(model: Any, wanted: Sequence[Any]) -> bool:
    """Returns whether any has changed. Traces of the model are then out of date."""
    changed = False
    for layer, vocabulary in zip(lookups(model), wanted, strict=True):
        if vocabulary[0] and vocabulary != _vocabulary(layer):
            layer.set_vocabulary(vocabulary[0], idf_weights=vocabulary[1])
            changed = True
    return changed


def refresh_constants(model: Any) -> bool:
    """Normalization computes with copies of its variables. Returns whether any has changed."""
    changed = False
    for layer in internals.layers_of(model):
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            before = layer.mean, layer.variance
            layer.finalize_state()
            changed |= not all(map(np.array_equal, before, (layer.mean, layer.variance)))
    return changed


def forget_traces(model: Any) -> None:
    model.train_function = model.test_function = model.predict_function = None


def lookups(model: Any) -> list[Any]:
    return [layer for layer in internals.layers_of(model) if isinstance(layer, _LOOKUPS)]


def _vocabulary(layer: Any) -> list[Any]:
    words = [
        word.item() if isinstance(word, np.generic) else word for word in layer.get_vocabulary()
    ]
    if not layer.get_vocabulary(include_special_tokens=False):
        return [[], None]
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    return [words, store["idf_weights"].tolist() if "idf_weights" in store else None]
