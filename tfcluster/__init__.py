"""Run, test and trust distributed TensorFlow like a single script."""

__version__ = "0.1.0"
