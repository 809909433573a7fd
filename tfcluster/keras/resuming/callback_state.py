"""The attributes of callbacks that have changed since training began, such as a count of patience.

The others are settings, and a script that is run again may have new ones.
"""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfcluster.keras import inspection
from tfcluster.training.archive import is_plain, pack

_STATELESS = keras.callbacks.CSVLogger, keras.callbacks.ProgbarLogger
# Keras flips the sign of min_delta once in each process.
_NOT_STATE = ("min_delta", "params", "_model")


class CallbackStates:
    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._callbacks: dict[str, Any] = {}
        counts = Counter[str]()
        for callback in callbacks:
            if not isinstance(callback, _STATELESS):
                counts[kind := type(callback).__name__] += 1
                self._callbacks[kind if counts[kind] == 1 else f"{kind} {counts[kind]}"] = callback
        self._at_start: dict[str, object] = {}

    def mark_start(self) -> None:
        self._at_start = {name: _identity(value) for name, _, value in self._attributes()}

    def changes(self) -> dict[str, Any]:
        """Each is a list of its value, and empty if it cannot be saved."""
        return {
            name: [value] if is_plain(value) else []
            for name, callback, value in self._attributes()
            if _identity(value) != self._at_start.get(name)
            and (is_plain(value) or not (inspection.is_stock(type(callback)) or callable(value)))
        }

    def restore(self, changes: dict[str, Any]) -> list[str]:
        """Returns the names of those that could not be saved."""
        for name, saved in changes.items():
            owner, _, attribute = name.partition(".")
            if saved and (callback := self._callbacks.get(owner)):
                setattr(callback, attribute, _filled(getattr(callback, attribute, None), saved[0]))
        return [name for name, saved in changes.items() if not saved]

    def _attributes(self) -> Iterator[tuple[str, Any, Any]]:
        for owner, callback in self._callbacks.items():
            for attribute, value in vars(callback).items():
                if attribute not in _NOT_STATE:
                    yield f"{owner}.{attribute}", callback, value


def _identity(value: Any) -> object:
    return zlib.crc32(pack(value).data) if is_plain(value) else f"object {id(value)}"


def _filled(now: Any, saved: Any) -> Any:
    """Variables stay the ones that they are, since the model may use them too."""
    leaves = tf.nest.flatten(now)
    if leaves and all(isinstance(each, (tf.Variable, keras.Variable)) for each in leaves):
        for variable, value in zip(leaves, tf.nest.flatten(saved), strict=True):
            variable.assign(value)
        return now
    return saved
