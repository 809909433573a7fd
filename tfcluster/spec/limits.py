"""Bounds on a spec, far above real use, so that a runaway one is refused before it costs much."""

FILE_BYTES = 256 * 1024
DEPTH = 20
# These two count what an alias stands for each time it is used.
VALUES = 20_000
CHARACTERS = 4 * 1024 * 1024
TASKS = 4096
THREADS = 4096
GPUS = 4096
NAME_BYTES = 64
ECHOED = 250  # of a path or an option, in a message
DURATION_DAYS = 365
