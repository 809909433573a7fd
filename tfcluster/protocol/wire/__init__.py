"""Messages as bytes on a pipe or a Unix socket.

`framing` encodes them. `channel` carries them on an event loop, and `blocking_channel` without one.
`acceptor` takes connections, `greeting` opens one between hosts, and `failure_detector` ends a dead
one.

Of `protocol/` it may import only `messages/`.
"""
