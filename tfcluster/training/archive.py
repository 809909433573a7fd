"""Plain data and arrays as one array of bytes, for a collective or for a checkpoint.

It is the length of a JSON text in 8 bytes, that text, and then the bytes of each array. In the
text, all but None, booleans, numbers, strings and lists is an object whose one key says what it is.
Reading one runs no code.
"""

import json
import math
from typing import Any

import numpy as np

from tfcluster.sync.values.arrays import Array

_LENGTH = np.dtype("<i8")


def pack(value: Any) -> Array:
    """Raises TypeError for what is not plain data. Tensors become arrays."""
    pieces: list[Array] = []
    text = np.frombuffer(json.dumps(_describe(value, pieces)).encode(), np.uint8)
    return np.concatenate([np.array([len(text)], _LENGTH).view(np.uint8), text, *pieces])


def is_plain(value: Any) -> bool:
    try:
        _describe(value, [])
    except (TypeError, RecursionError):
        return False
    return True


def unpack(archive: Array) -> Any:
    position = _LENGTH.itemsize + int(archive[: _LENGTH.itemsize].view(_LENGTH)[0])

    def rebuild(node: dict[str, Any]) -> Any:
        nonlocal position
        ((kind, content),) = node.items()
        if kind in ("dict", "tuple"):
            return dict(content) if kind == "dict" else tuple(content)
        dtype, shape = np.dtype(content[0]), content[1]
        start, position = position, position + dtype.itemsize * math.prod(shape)
        array = archive[start:position].view(dtype).reshape(shape)
        return array[()] if kind == "scalar" else array

    return json.loads(archive[_LENGTH.itemsize : position].tobytes(), object_hook=rebuild)


def _describe(value: Any, pieces: list[Array]) -> Any:
    if value is None or (isinstance(value, (int, float, str)) and not hasattr(value, "dtype")):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, dict):
        return {"dict": [_describe(list(item), pieces) for item in value.items()]}
    if isinstance(value, (list, tuple)):
        items = [_describe(item, pieces) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if not hasattr(value, "__array__") or (array := np.asarray(value)).dtype.kind in "OSUMm":
        raise TypeError(f"a {type(value).__name__} is no plain data")
    pieces.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return {"scalar" if isinstance(value, np.generic) else "array": [array.dtype.name, array.shape]}
