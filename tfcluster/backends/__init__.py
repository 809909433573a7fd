"""A back end says how an agent is started, and nothing else."""
