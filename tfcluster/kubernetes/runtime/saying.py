"""tfcluster's own lines in a pod's log."""

import sys


def say(text: str) -> None:
    print(f"tfcluster: {text}", file=sys.stderr, flush=True)
