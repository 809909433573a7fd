"""Keras 3 on many workers."""

from tfcluster.keras.sync import Sync

__all__ = ["Sync"]
