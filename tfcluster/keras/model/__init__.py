"""Keeps the workers' models alike.

`variables.py` copies and compares what is in variables. `preprocessing.py` has what some layers
keep outside them, and `description.py` what cannot be copied and so has to be the same.
"""
