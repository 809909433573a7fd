"""The agent starts, watches and ends one host's tasks. It imports no TensorFlow.

From the top down, each importing only what is below it:

    __main__.py  remote.py             the entry on the launcher's machine, and on any other
    watchdog.py                        the agent's parent, which cleans up if the agent is killed
    agent.py                           carries out the launcher's orders
    host.py  barriers.py  inspection/  prepares the host; settles barriers; looks into tasks
    network/  task_socket.py           the tasks' ports; the socket on which tasks reach the agent
    processes/                         starts, signals and reaps tasks
    environment/  gpus/                what each task is given

It decides nothing, and reaches the launcher and the tasks only by `protocol/`.
"""
