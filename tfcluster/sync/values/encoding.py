"""The wire form of the values that `gather` and queues carry.

Anyone who reaches a server's port can write to it, so a value travels as data and never as a
pickle: JSON in which each container and each array is a list that starts with its kind.
"""

import base64
import json
import sys
from typing import Any

MAX_VALUE_BYTES = 1 << 20
"""The limit on one encoded value. Bytes and arrays grow by a third when encoded."""

_to_json = json.JSONEncoder(separators=(",", ":")).encode
_PLAIN = (type(None), bool, int, float, str)
_SUPPORTED = (
    "None, bool, int, float, str, bytes, numpy arrays and scalars, eager tensors, "
    "and lists, tuples and dicts of those"
)


def encode(value: object, sender: str = "gather") -> bytes:
    """`sender` is the subject of an error's text.

    None is the empty string, so a task that calls `wait` gives None to those that `gather`.
    """
    if value is None:
        return b""
    try:
        data = _to_json(_flatten(value, sender)).encode()
    except RecursionError:
        raise ValueError(f"{sender} cannot send a value that contains itself.") from None
    _check_size(len(data), sender)
    return data


def decode(data: bytes) -> Any:
    """Raises ValueError for what `encode` cannot have made."""
    if not data:
        return None
    try:
        return _rebuild(json.loads(data))
    except (TypeError, LookupError, RecursionError) as error:
        raise ValueError(f"malformed value: {error}") from None


def _check_size(size: int, sender: str) -> None:
    if size > MAX_VALUE_BYTES:
        raise ValueError(
            f"{sender} carries up to {MAX_VALUE_BYTES:,} encoded bytes in a value, but this one "
            f"takes {size:,} or more. Put large values in a shared variable."
        )


def _flatten(value: Any, sender: str) -> Any:
    if type(value) in _PLAIN:
        return value
    # A value can be numpy's or TensorFlow's only if its library is loaded already.
    numpy, tensorflow = sys.modules.get("numpy"), sys.modules.get("tensorflow")
    if numpy and isinstance(value, (numpy.ndarray, numpy.generic)):
        kind = "scalar" if isinstance(value, numpy.generic) else "array"
        return _flatten_array(kind, value, sender)
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, (bytes, bytearray)):
        _check_size(len(value), sender)
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, (list, tuple)):
        items = [_flatten(item, sender) for item in value]
        return ["list" if isinstance(value, list) else "tuple", *items]
    if isinstance(value, dict):
        pairs = [[_flatten(key, sender), _flatten(item, sender)] for key, item in value.items()]
        return ["dict", *pairs]
    if tensorflow and tensorflow.is_tensor(value) and hasattr(value, "numpy"):
        return _flatten(value.numpy(), sender)
    raise TypeError(f"{sender} cannot send a {type(value).__name__}. It sends {_SUPPORTED}.")


def _flatten_array(kind: str, array: Any, sender: str) -> list[Any]:
    dtype = array.dtype
    if dtype.name != "bfloat16" and dtype.kind not in "biufcSUMm":
        raise TypeError(
            f"{sender} cannot send an array of dtype {dtype}. Convert it with tolist()."
        )
    _check_size(array.nbytes, sender)
    if not dtype.itemsize:
        array = array.__array__()
        dtype = array.dtype
    spelling = "bfloat16" if dtype.name == "bfloat16" else dtype.str
    return [kind, spelling, array.shape, base64.b64encode(array.tobytes()).decode()]


def _rebuild(node: Any) -> Any:
    if isinstance(node, _PLAIN):
        return node
    kind, *items = node
    if kind == "bytes":
        return base64.b64decode(items[0])
    if kind == "list":
        return [_rebuild(item) for item in items]
    if kind == "tuple":
        return tuple(_rebuild(item) for item in items)
    if kind == "dict":
        return {_rebuild(key): _rebuild(item) for key, item in items}
    if kind in ("array", "scalar"):
        array = _rebuild_array(*items)
        return array if kind == "array" else array[()]
    raise ValueError(f"malformed value: unknown kind {kind!r}")


def _rebuild_array(spelling: str, shape: list[int], data: str) -> Any:
    import numpy as np

    if spelling == "bfloat16":
        import ml_dtypes  # noqa: F401  Importing it teaches numpy the name.
    # frombuffer refuses dtypes that hold objects, so the bytes are never taken for pointers.
    return np.frombuffer(bytearray(base64.b64decode(data)), np.dtype(spelling)).reshape(shape)
