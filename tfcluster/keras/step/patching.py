"""Replaces methods and functions for the length of one step, or of its trace."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tfcluster.keras import internals

_MISSING = object()
_lock = threading.RLock()
_graph: contextvars.ContextVar[Any] = contextvars.ContextVar("graph", default=_MISSING)


class Patch(NamedTuple):
    owner: Any
    """A class, an instance or a module."""
    name: str
    replacement: Callable[..., Any]
    """It is called with the original, and then the original's arguments."""


def on_subclasses(base: type, name: str, replacement: Callable[..., Any]) -> list[Patch]:
    """For a method of this class, and for each one that overrides it."""
    classes: list[type] = [base]
    for each in classes:
        children: list[type] = each.__subclasses__()
        classes += [child for child in children if child not in classes]
    return [
        Patch(each, name, replacement) for each in classes if each is base or name in vars(each)
    ]


@contextlib.contextmanager
def applied(patches: Iterable[Patch]) -> Iterator[None]:
    """Other threads get the originals. So do other tf.functions, whose traces outlive the step."""
    with _lock, contextlib.ExitStack() as undo:
        for owner, name, replacement in patches:
            undo.callback(_set, owner, name, vars(owner).get(name, _MISSING))
            _set(owner, name, _guarded(getattr(owner, name), replacement))
        undo.callback(_graph.reset, _graph.set(internals.function_graph()))
        yield


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    token = _graph.set(_MISSING)
    try:
        yield
    finally:
        _graph.reset(token)


def _guarded(original: Callable[..., Any], replacement: Callable[..., Any]) -> Any:
    def patched(*args: Any, **kwargs: Any) -> Any:
        if _graph.get() is internals.function_graph():
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    return tf.autograph.experimental.do_not_convert(patched)


def _set(owner: Any, name: str, value: Any) -> None:
    if value is _MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, value)
