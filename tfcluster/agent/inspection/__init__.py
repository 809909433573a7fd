"""Looks into this host's tasks: their `stacks`, a `survey` for `status`, and debugger `prompts`.

Of `agent/` it may import `task_socket.py`, `processes/` and what is below them.
"""
