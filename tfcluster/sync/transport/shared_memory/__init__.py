"""Shared memory between a task and the ps tasks of its host.

A segment is a memfd, so nothing is left after a kill and the size of /dev/shm does not matter.

1. A task leases a segment from the `pool` of the host's first ps, whose `service` it asks over the
   `wire`. `leases` is the task's side.
2. Each ps of the host maps the segment, and wraps its blocks there as tensors: the `views`. The
   blocks of any other ps travel over gRPC.
3. Stock ops read and write those views. Only the requests cross gRPC.
4. The segment goes back into the pool only if the task says that all went well. After a failure or
   a death, a step that nobody waits for may still use it, so it is retired.
"""
