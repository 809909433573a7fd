"""The agent starts, watches and ends one host's tasks. It imports no TensorFlow.

From the top down, each importing only what is below it:

    __main__.py  remote.py             the entry on the launcher's machine, and on any other
    watchdog.py                        the agent's parent, which cleans up if the agent is killed
    agent.py                           carries out the launcher's orders
    host.py  barriers.py  inspection/  sets the host up; runs barriers; looks into tasks
    network/  task_socket.py           the tasks' ports; the socket on which tasks reach the agent
    processes/                         starts, signals and reaps tasks
    environment/  gpus/                what each task is given

The launcher makes all decisions. The agent talks to it and to the tasks only through `protocol/`.
"""
