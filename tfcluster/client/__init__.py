"""A cluster as a Python object: `launch`, calls of functions, and faults on demand."""
