"""Runs steps on TensorFlow servers: each call has a deadline, and a failure names a server.

`servers` makes the calls, over a `link` to each server, which retries steps and holds a `session`.
`watching` keeps their deadlines from the caller's thread. `graph` has the pieces that steps are
built from. `error_text`, `reclaiming` and `builds` work around faults of TensorFlow.

It may import `operations/`, `values/` and `errors`.
"""
