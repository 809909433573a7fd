"""Checks what users pass, and says how it is encoded and cut up.

`arguments` checks names and timeouts, and `arrays` values, shapes and dtypes. `encoding` is the
wire form of what `gather` and queues carry, and `layout` cuts a variable into blocks.

It imports no TensorFlow, and nothing else of `sync/`.
"""
