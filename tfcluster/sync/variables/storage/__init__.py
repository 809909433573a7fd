"""Keeps one variable's value on the servers, and applies each update once and as a whole.

`store` is the interface. `single_store` is for a variable of one block. `sharded_store` is for the
rest, with the commit protocol in `sharded_steps` and a bound on its memory in `staging`.

Of `variables/` it may import only `capacity` and what is below that.
"""
