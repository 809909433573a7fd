"""The processes of this host's tasks.

`tasks` starts and ends them, by `spawn` or from a fork server (`forks`). `tree` says which task
each process belongs to, and `output` forwards what they print. `oom_watch` recognizes a kill for
lack of memory, and `warning_signals` forwards SIGUSR1 and SIGUSR2.

Of `agent/` it may import only `environment/`.
"""
