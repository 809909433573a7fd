"""Messages as bytes: two lengths, a JSON list of the kind and its fields, then raw data.

`task/probe.py` and `task/debugger.py` may not import this, and write the same format by hand.
"""

import json
import struct
from dataclasses import fields
from types import NoneType, UnionType
from typing import get_args, get_origin

from tfcluster.protocol.messages import Message

_LENGTHS = struct.Struct("!II")
_LARGEST_HEADER = 1 << 26
_LARGEST_REPEAT = 1 << 14
_KINDS = {kind.__name__: kind for kind in Message.__subclasses__()}
_FIELDS = {kind: [f.name for f in fields(kind) if f.name != "data"] for kind in _KINDS.values()}
_WITH_DATA = {kind for kind in _KINDS.values() if any(f.name == "data" for f in fields(kind))}
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_from_json = json.JSONDecoder().raw_decode


def _json_types(annotation: object) -> tuple[type, ...]:
    """What a field may arrive as. Only the outermost type counts, which keeps barriers quick."""
    outer = get_origin(annotation) or annotation
    if outer is UnionType:
        return sum(map(_json_types, get_args(annotation)), ())
    if outer is float:
        return (float, int)
    return (outer,) if outer in (str, int, bool, list, dict, NoneType) else (object,)


_TYPES = {kind: [_json_types(f.type) for f in fields(kind) if f.name != "data"] for kind in _FIELDS}


class ProtocolError(ValueError):
    """The other end sent something that is not a message."""


def encode(message: Message) -> list[bytes]:
    """Returns the buffers to write in order. Large data is not copied."""
    kind, values = type(message), vars(message)
    header = _to_json([kind.__name__, *[values[name] for name in _FIELDS[kind]]]).encode()
    data = values.get("data", b"")
    head = _LENGTHS.pack(len(header), len(data)) + header
    return [head + data] if len(data) < 1 << 17 else [head, data]


class Decoder:
    """Turns a stream that arrives in pieces of any size back into messages.

    Receivers must not change a message: one that comes again, as in a loop of barriers, is handed
    out again without being parsed.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._last_data: bytes | None = None
        self._last_messages: list[Message] = []

    def feed(self, data: bytes) -> list[Message]:
        if data == self._last_data:
            return self._last_messages
        whole = not self._buffer and len(data) < _LARGEST_REPEAT
        self._buffer += data
        messages = list(iter(self._take, None))
        repeatable = whole and not self._buffer
        self._last_data, self._last_messages = (data, messages) if repeatable else (None, [])
        return messages

    def _take(self) -> Message | None:
        buffer = self._buffer
        if len(buffer) < _LENGTHS.size:
            return None
        header_size, data_size = _LENGTHS.unpack_from(buffer)
        middle = _LENGTHS.size + header_size
        end = middle + data_size
        try:
            if header_size > _LARGEST_HEADER:
                raise ValueError("the header is too long")
            if len(buffer) < end:
                return None
            header = _from_json(buffer[_LENGTHS.size : middle].decode())[0]
            kind, values = _KINDS[header[0]], header[1:]
            if len(values) != len(_TYPES[kind]) or not all(map(isinstance, values, _TYPES[kind])):
                raise TypeError("its fields are not those of its kind")
            if kind in _WITH_DATA:
                values.append(bytes(memoryview(buffer)[middle:end]))
            message = kind(*values)
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise ProtocolError(f"not a message: {bytes(buffer[:60])!r}") from error
        del buffer[:end]
        return message
