"""Checks of the names, timeouts and capacities that the kinds of shared state are given."""

import threading
from numbers import Integral, Real

MAX_NAME_LENGTH = 512


def checked_name(kind: str, name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A {kind}'s name must be a string, not {name!r}.")
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise ValueError(
            f"A {kind}'s name must have 1 to {MAX_NAME_LENGTH} printable characters, "
            f"but it is {name[: MAX_NAME_LENGTH + 1]!r}."
        )
    return name


def checked_capacity(capacity: int) -> int:
    if isinstance(capacity, bool) or not isinstance(capacity, (int, Integral)):
        raise TypeError(f"A queue's capacity must be a whole number of items, not {capacity!r}.")
    if not 0 < capacity < 1 << 63:
        raise ValueError(f"A queue's capacity must be from 1 to 2**63 - 1, not {capacity!r}.")
    return int(capacity)


def checked_timeout(timeout: float | None, default: float) -> float:
    """Seconds that `threading` accepts. Infinity becomes some centuries."""
    if timeout is None:
        timeout = default
    if isinstance(timeout, bool) or not isinstance(timeout, (float, int, Real)):
        raise TypeError(f"A timeout must be a number of seconds or None, not {timeout!r}.")
    if not timeout >= 0:
        raise ValueError(f"A timeout must be 0 or more seconds, not {timeout!r}.")
    return min(float(timeout), threading.TIMEOUT_MAX / 2)
