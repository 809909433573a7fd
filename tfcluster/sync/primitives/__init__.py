"""What variables, locks, barriers and queues are built from, each a few stock ops on a server.

`register` is a compare-and-swap register, `wake_up` a queue that a waiter blocks on, and
`incarnations` tells a restarted server from its predecessor.

It may import `rpc/`, `operations/` and `values/`.
"""
