"""Barriers through a TensorFlow server: `server_backend` is a member's side, `steps` the server's.

The other barrier back end, which goes through the agent, is `task/agent_barrier.py`. This package
may import `primitives/`, the handles, and what is below them.
"""
