"""Barriers, locks, queues and shared variables whose state lives on tf.train.Server.

From the top down, each importing only what is below it:

    state.py                                     the entry, which connects on first use
    client.py                                    puts one process's parts together
    variables/  locks/  barriers/  queues/       the protocols
    variable.py  lock.py  barrier.py  queue.py   the handles that users get
    primitives/  transport/                      registers and wake-up queues; moving large arrays
    rpc/                                         sessions, steps and retries
    operations/  values/  errors.py              call threads and undos; checks of what users pass

A step is one run of a small graph on a server. The home server is the first one: it holds the
barriers, the locks, the queues and the catalog of variables.

`state.py`, the handles, `operations/` and `values/` load without TensorFlow. Nothing here imports
the launcher, the agent or the protocol: it needs only the servers' addresses.
"""

from tfcluster.sync.barrier import Barrier, BarrierBackend
from tfcluster.sync.state import SharedState

__all__ = ["Barrier", "BarrierBackend", "SharedState"]
