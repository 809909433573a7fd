"""Barriers, locks and shared variables whose state lives on tf.train.Server."""
