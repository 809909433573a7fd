"""Errors whose text TensorFlow cannot decode.

It takes the text of a failed call for UTF-8, though paths, names and what gRPC adds can be any
bytes. It then raises UnicodeDecodeError in place of the error, whose code is lost.
"""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

T = TypeVar("T")

# What gRPC appends to the text has the code once more. Its numbers are TensorFlow's.
_CODE = re.compile(r'grpc_status"?:(\d+)')
_KINDS = {
    tf.errors.CANCELLED: tf.errors.CancelledError,
    tf.errors.DEADLINE_EXCEEDED: tf.errors.DeadlineExceededError,
    tf.errors.ABORTED: tf.errors.AbortedError,
    tf.errors.UNAVAILABLE: tf.errors.UnavailableError,
}


def with_decoded_errors(call: Callable[..., T], *arguments: Any) -> T:
    """Makes a call into TensorFlow, and raises the OpError that it meant to."""
    try:
        return call(*arguments)
    except UnicodeDecodeError as error:
        text = error.object.decode(errors="backslashreplace")
    code = int(found[1]) if (found := _CODE.search(text)) else None
    raise _KINDS.get(code, tf.errors.UnknownError)(None, None, text)
