"""tfcluster beside its peers, each figure as a ratio within one run: `make bench`."""
