"""Locks: `wait_queue` is a lock's state on the home server, and `claims` takes and releases it.

It may import `primitives/`, the handles, and what is below them.
"""
