"""Calls of functions on tasks."""
