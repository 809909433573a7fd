"""Timelines: what each task did and waited for. docs/tracing.md is the manual.

Inside a task, `spans` and `profiler` yield events, and a `recorder` packs them into chunks. A
`timeline` joins the chunks of all tasks. Only `profiler` needs TensorFlow, and this file imports
nothing, so that the launcher can have a timeline without it.
"""
