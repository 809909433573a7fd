"""Timelines: what each task did and waited for. docs/tracing.md is the manual.

1. In a task, `spans` yields `events` for tfcluster's own operations, `profiler` and `xplanes` for
   this process's TensorFlow ops, and `steps` for the ops that its sessions ran on other tasks.
2. A `recorder` collects them in a `tally`, and dumps that as a chunk every few seconds.
3. A `timeline` joins the chunks of all tasks: in the launcher, or else through a `shared_file`.
4. `chrome` writes the file, and `summary` the text, in which `blame` finds who was waited for.

It may import `system/` and all below it. Only `profiler` imports TensorFlow, so that the launcher
can have a timeline without it.
"""
