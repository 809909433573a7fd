"""Runs steps on TensorFlow servers: each call has a deadline, and a failure names a server.

`servers` retries and blames, over a `link` to each server, which holds a `session`. `graph` has the
pieces that steps are built from. `reclaiming` and `builds` work around a leak in TensorFlow.

It may import `operations/`, `values/` and `errors`.
"""
