"""Waiting for something that no event announces."""

import time
from collections.abc import Callable


def poll_until(condition: Callable[[], object], seconds: float, interval: float = 0.002) -> bool:
    """Tests `condition` every `interval` seconds. Returns False if it is still false at the end."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(interval)
    return True
