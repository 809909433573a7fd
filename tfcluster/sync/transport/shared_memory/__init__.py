"""Shared memory between a task and the ps tasks of its host.

A window is a memfd, so nothing is left after a kill and the size of /dev/shm does not matter. Each
ps wraps parts of it as tensors, which stock ops then read and write. Only requests cross gRPC.

The first ps keeps a pool of windows and leases each to one task at a time. A window goes back into
the pool only if its lessee says that all went well. After anything else, a step that nobody waits
for may still use it, so it is retired.
"""
