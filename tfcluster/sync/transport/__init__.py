"""Moves the blocks of variables between a task and the servers. No guarantee depends on how.

`block_io` puts and gets blocks over gRPC through a `Transport`, which `relay` is. `shared_memory/`
is the path within a host. `copying` and `recycling` make the copies cheap.

It may import `rpc/`, `operations/` and `values/`.
"""
