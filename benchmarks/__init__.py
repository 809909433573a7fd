"""tfcluster beside its peers, each figure as a ratio within one run: `make bench`.

`__main__` lists the groups, each of which yields `figure`s. `peers/` has the scripts for Ray and
torch, which run in a Python of their own. `limits` is a separate command, for large sizes.
"""
