"""Calls of functions on tasks, as `Cluster.run` and `Cluster.submit` make them.

`caller` works in the user's thread: it pickles the call, waits, and gives up at a timeout.
`dispatcher` works in the run thread: it sends each call once its task is ready, and turns the
result, or the task's death, into the outcome of a future.
"""
