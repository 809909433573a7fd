"""Assigns GPUs: `nvml` lists them, `visible` applies CUDA's filter, and `assignment` chooses.

It imports nothing else of `agent/`.
"""
