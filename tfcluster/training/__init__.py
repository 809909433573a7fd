"""Keeps the replicas of a model in step, on top of shared variables and barriers."""
