"""Takes a nested value apart into arrays and a hashable tree, and puts it together again."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from tfcluster.sync.values.arrays import Array, Shape


class Leaf(NamedTuple):
    kind: Literal["array", "scalar", "tensor"]
    dtype: np.dtype[Any]
    shape: Shape


class Branch(NamedTuple):
    container: type
    """dict, list, tuple or a named tuple."""
    keys: tuple[Any, ...]
    children: tuple["Tree", ...]


Tree = Leaf | Branch | None

_KEYS = (str, int, float, type(None))
_TAKES = "A group takes numbers, arrays and tensors, and lists, tuples and dicts of those"


def flatten(value: Any, arrays: list[Array]) -> Tree:
    """Appends each leaf to `arrays`, flat and contiguous. Raises TypeError for other values."""
    if type(value) is np.ndarray:
        return _leaf("array", value, arrays)
    if value is None:
        return None
    if isinstance(value, (list, tuple)):
        plain = list if isinstance(value, list) else tuple
        fields = getattr(value, "_fields", ())
        return Branch(
            type(value) if fields else plain,
            fields,
            tuple([flatten(item, arrays) for item in value]),
        )
    if isinstance(value, Mapping):
        keys = tuple(map(_checked_key, value))
        return Branch(dict, keys, tuple([flatten(item, arrays) for item in value.values()]))
    if isinstance(value, (int, float, complex, np.generic)):
        return _leaf("scalar", np.asarray(value), arrays)
    # A value can be TensorFlow's only if that is loaded already.
    tf = sys.modules.get("tensorflow")
    if tf and (tf.is_tensor(value) or hasattr(value, "__tf_tensor__")):
        if isinstance(value, (tf.SparseTensor, tf.RaggedTensor)):
            raise TypeError(f"{_TAKES}, but not a {type(value).__name__}. Make it dense.")
        return _leaf("tensor", np.asarray(tf.convert_to_tensor(value)), arrays)
    if hasattr(value, "__array__") and not hasattr(value, "fill_value"):  # a mask would be lost
        return _leaf("array", np.asarray(value), arrays)
    raise TypeError(f"{_TAKES}, but not a {type(value).__name__}. task.gather takes more kinds.")


def rebuild(tree: Tree, arrays: Iterator[Array]) -> Any:
    """The inverse of `flatten`. The arrays decide the shapes and dtypes."""
    if isinstance(tree, Leaf):
        array = next(arrays)
        if tree.kind == "tensor":
            import tensorflow as tf

            return tf.convert_to_tensor(array)
        return array if tree.kind == "array" else array[()]
    if tree is None:
        return None
    items = [rebuild(child, arrays) for child in tree.children]
    if tree.container is dict:
        return dict(zip(tree.keys, items, strict=True))
    return tree.container(items) if tree.container in (list, tuple) else tree.container(*items)


def _leaf(kind: Literal["array", "scalar", "tensor"], array: Array, arrays: list[Array]) -> Leaf:
    dtype = array.dtype
    if dtype.kind not in "biufc" and dtype.name != "bfloat16":
        raise TypeError(f"{_TAKES}, but no values of dtype {dtype}. task.gather takes more kinds.")
    if not dtype.isnative:
        array = array.astype(dtype.newbyteorder())
    arrays.append(array.ravel())
    return Leaf(kind, array.dtype, array.shape)


def _checked_key(key: Any) -> Any:
    key = key.item() if isinstance(key, np.generic) else key
    if not isinstance(key, _KEYS):
        raise TypeError(f"A group takes dicts whose keys are strings or numbers, not {key!r}.")
    return key
