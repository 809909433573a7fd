"""The processes of this host's tasks.

`tasks` starts and ends them, by `spawn` or from one of the `forks`. `tree` says whose each process
is. `output` carries what they print, and `oom_watch` tells a kill for memory from any other.

Of `agent/` it may import only `environment/`.
"""
