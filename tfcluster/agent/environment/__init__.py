"""What a task starts with: its `variables`, its `workdir`, its allocator and its interpreter.

It imports nothing else of `agent/`.
"""
