"""Bounded FIFO queues on the home server.

From the top down:

    store.py      opens a queue, and makes each call on it an operation
    request.py    one put or get, from its first attempt to its end or its undo
    timeouts.py   what a long wait says, and whom it blames
    waiters.py    looks at who waits, and wakes those whose turn it is
    record.py     a queue's capacity, and which tasks use it
    pace.py       when a short pause is cheaper than a wait
    steps.py      the server's side

It may import `primitives/`, the handles, and what is below them.
"""
