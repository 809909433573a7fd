"""What is too large for one message: a folder's `files`, and the `pickling` of calls and results,
which travel in `pieces`.

Of `protocol/` it may import `wire/` and `messages/`.
"""
