"""Messages as bytes on a pipe or a Unix socket.

`framing` encodes them. `channel` carries them on an event loop, and `blocking_channel` without one.
`acceptor` accepts connections, `greeting` starts one between hosts, and `failure_detector` notices
a dead one.

Of `protocol/` it may import only `messages/`.
"""
