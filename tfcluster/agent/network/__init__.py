"""This host's `address`, and its tasks' `ports`: holding them, trying their `reachability` from
other hosts, and closing them to the outside with the `loopback_binder`.

Of `agent/` it may import only `processes/` and what is below that.
"""
