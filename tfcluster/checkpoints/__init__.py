"""Saves shared variables in TensorFlow's checkpoint format, and restores them.

`saving` and `restoring` move the values, in the groups that `batching` makes. `folder` keeps the
files, so that a checkpoint appears whole or not at all.
"""
