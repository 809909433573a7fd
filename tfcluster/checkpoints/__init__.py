"""Saves shared variables in TensorFlow's checkpoint format, and restores them."""
