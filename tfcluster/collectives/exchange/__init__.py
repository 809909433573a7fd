"""Moves the data of one round between members that are connected. It runs in the caller's thread.

`rounds.py` has each collective. `communicator.py` has their first and last steps, over the sockets
of `links.py`. In between, `reducing.py` and `gathering.py` pass chunks through a host's
`workspace.py` into `results.py`, and `between_hosts.py` carries them among the hosts' leaders. It
imports `values/`.
"""
