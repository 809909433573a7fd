"""Refuses shared state in a fork of a process that uses gRPC. Imports no TensorFlow.

A fork has none of gRPC's threads, so its calls would hang or crash, on new connections too.
"""

import os

from tfcluster.errors import TFClusterError

_first_user: int | None = None


def note_grpc_use() -> None:
    global _first_user
    _first_user = _first_user or os.getpid()


def is_unusable_fork() -> bool:
    return _first_user is not None and _first_user != os.getpid()


def refuse_in_fork() -> None:
    if is_unusable_fork():
        raise TFClusterError(
            "Barriers, locks and variables cannot be used in a fork of a process that has used "
            "them or runs a server. Start the child with multiprocessing's spawn method."
        )
