"""Decides what happens in a run. It does no I/O and reads no clock, so tests can replay any run.

`supervisor` takes `events` and gives decisions. It keeps each task's `records` in the `roster`, and
its `deadlines`, `linger` and `shutdown` run on `alarms`. `blame`, `stalls`, `diagnosis` and
`missing_scripts` find the task at fault.

It imports nothing else of `launcher/`, and of `protocol/` only the messages.
"""
