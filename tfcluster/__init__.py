"""Run, test and trust distributed TensorFlow like a single script.

Importing this package imports no TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING

from tfcluster.errors import (
    BarrierBroken,
    BarrierTimeout,
    CheckpointError,
    ClusterTimeout,
    LaunchError,
    NotPicklable,
    PeerLost,
    SpecError,
    TaskFailed,
    TFClusterError,
    VariableDeleted,
)

if TYPE_CHECKING:
    from tfcluster.client.cluster import Cluster
    from tfcluster.client.connecting import Connection, connect
    from tfcluster.client.launching import launch
    from tfcluster.client.task_handle import TaskHandle
    from tfcluster.task.current import current_task
    from tfcluster.task.handle import Task

__version__ = "0.1.0"

__all__ = [
    "BarrierBroken",
    "BarrierTimeout",
    "CheckpointError",
    "Cluster",
    "ClusterTimeout",
    "Connection",
    "LaunchError",
    "NotPicklable",
    "PeerLost",
    "SpecError",
    "TFClusterError",
    "Task",
    "TaskFailed",
    "TaskHandle",
    "VariableDeleted",
    "connect",
    "current_task",
    "launch",
]

# Loaded on first use, since the agent, the command line and every pytest run import this file.
_HOMES = {
    "Cluster": "client.cluster",
    "Connection": "client.connecting",
    "connect": "client.connecting",
    "launch": "client.launching",
    "TaskHandle": "client.task_handle",
    "current_task": "task.current",
    "Task": "task.handle",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("bench", "keras"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
