"""Tells when a `with` statement has ended, even if an interrupt kept its `__exit__` from running.

A signal handler can raise on the way into `__exit__`, before any line of it. So no code there can
be relied on. What can be is that the statement looks `__exit__` up before it calls `__enter__`,
and holds the only reference to what it got until it ends. A weak reference to that object shows
the end, without any Python code in the thread that was interrupted.
"""

import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

T = TypeVar("T")


class Scope:
    """The time from `__enter__` on. Any thread may ask whether it is over."""

    __slots__ = ("_ended", "_statement", "_trigger")

    def __init__(self, statement: "weakref.ref[Any] | None" = None) -> None:
        """Without a statement, as when `__enter__` is called by hand, only `end` ends it."""
        self._statement = statement
        self._ended = False
        self._trigger: weakref.ref[Any] | None = None

    @property
    def over(self) -> bool:
        return self._ended or (self._statement is not None and self._statement() is None)

    def end(self) -> None:
        self._ended = True

    def part(self) -> "Scope":
        """A scope that ends with the same statement, or sooner by its own `end`."""
        return Scope(self._statement)

    def after_statement(self, action: Callable[[Any], object] | None) -> None:
        """Sets what to call when the statement ends. It must be C code: Python's can be
        interrupted."""
        self._trigger = None
        if action and self._statement and (held := self._statement()):
            self._trigger = weakref.ref(held, action)


def _callers_instruction() -> object:
    frame = sys._getframe(2)
    return id(frame), frame.f_lasti


class _Exit:
    """Stands for `__exit__`. Each lookup gives a new object, which only the statement holds."""

    def __get__(self, manager: "ScopedContext[Any] | None", owner: type) -> Any:
        if manager is None:
            return lambda manager, *error: manager._leave(*error)
        held = partial(manager._leave)
        manager._lookups[threading.get_ident()] = _callers_instruction(), weakref.ref(held)
        return held


class ScopedContext(ABC, Generic[T]):
    """A context manager that is given a `Scope` each time that it is entered."""

    def __init__(self) -> None:
        self._lookups: dict[int, tuple[object, weakref.ref[Any]]] = {}  # the last of each thread

    @abstractmethod
    def _enter(self, scope: Scope) -> T: ...

    @abstractmethod
    def _leave(
        self,
        kind: type[BaseException] | None,
        raised: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """The usual `__exit__`, which an interrupt can skip or cut short."""

    def __enter__(self) -> T:
        # A `with` statement looks up `__exit__` and calls this in one instruction. After any other
        # lookup, the object's lifetime says nothing about the scope.
        instruction, statement = self._lookups.pop(threading.get_ident(), (None, None))
        return self._enter(Scope(statement if instruction == _callers_instruction() else None))

    if TYPE_CHECKING:

        def __exit__(self, *error: object) -> None: ...

    else:
        __exit__ = _Exit()
