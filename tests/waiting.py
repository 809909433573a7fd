"""Waiting on a condition, with a deadline."""

import time

TIMEOUT = 60


def until(condition, seconds=TIMEOUT, explain=lambda: "", pause=0.01):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s\n{explain()}"
        time.sleep(pause)
    return value
