"""How the launcher, the agents and the tasks talk. Nothing here listens on a TCP port.

From the top down, each importing only what is below it:

    directory.py  rounds.py  payloads/   where clusters are found; barrier rounds; files and pickles
    wire/                                messages as bytes on a stream
    messages/                            what is said, and by whom

It imports nothing of the launcher, the agent or the task.
"""
