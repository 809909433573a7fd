"""A back end says how an agent is started and reached, and nothing else.

agents, choice    the interface that the launcher uses, and the back end for a spec
local             the agent on this machine
remote            agents on other hosts, each behind a local `client` process
ssh, slurm        the command lines and errors of those clients
allocation        the Slurm job that the launcher runs in
sbatch            the script that queues such a job
"""
