"""Moves the blocks of variables between a task and the servers. No guarantee depends on how.

`block_io` has the `Transport` interface and its plain form over gRPC. `relay` is the fast one
between hosts, and `shared_memory/` the path within a host. `copying` and `recycling` make the
copies cheap.

It may import `rpc/`, `operations/` and `values/`.
"""
