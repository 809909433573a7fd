"""Barriers, locks and shared variables whose state lives on tf.train.Server."""

from tfcluster.sync.barrier import Barrier, BarrierBackend
from tfcluster.sync.state import SharedState

__all__ = ["Barrier", "BarrierBackend", "SharedState"]
