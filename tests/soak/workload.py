"""What the tasks of a soak round run. They check the guarantees as they go, in the round's folder.

Arguments: the kind of work, and the number of rows of its large variable.
"""

import contextlib
import fcntl
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import tfcluster

WORKERS, ATTEMPTS, STEPS = 3, 4, 200
CELLS = WORKERS * ATTEMPTS * STEPS


def note(name, text=""):
    """One write, which a kill can neither tear nor leave in a buffer."""
    with open(name, "ab", buffering=0) as file:
        file.write(f"{text}\n".encode())


def notes(name):
    return [int(line) for line in Path(name).read_text().split()] if os.path.exists(name) else []


def require(condition, text):
    if not condition:
        note("violations", f"{os.environ['TFCLUSTER_TASK']}: {text}")


def ledger_faults(table, acknowledged):
    """Each update sets a column of its own to 1, so the table shows what became of it."""
    if (table != table[0]).any():
        yield "an update was read half-applied"
    if table.max() > 1:
        yield "an update was applied twice"
    if not table[0, acknowledged].all():
        yield "an acknowledged update was lost"


def saved_table(folder="saved"):
    import tensorflow as tf

    with contextlib.suppress(tf.errors.OpError, ValueError):  # there is none, or it was pruned
        return tf.train.load_variable(str(folder), "table")


def ledger(task, rows):
    import numpy as np

    # A restart of the whole cluster goes back to a checkpoint, and so starts a new account.
    account = task.attempt if os.environ["RESTARTS"] == "cluster" else 0
    saved = saved_table()
    table = task.variable("table", shape=(rows, CELLS), dtype="int32")
    require(saved is None or (table.read() >= saved).all(), "the checkpoint was not restored")
    tickets, guarded = task.variable("tickets", 0), task.variable("guarded", 0)
    first = (task.index * ATTEMPTS + task.attempt) * STEPS
    for step in itertools.count():
        last = os.path.exists("finish")
        if step < STEPS:
            update = np.zeros((rows, CELLS), "int32")
            update[:, first + step] = 1
            table.scatter_add(np.arange(rows), update) if step % 3 else table.assign_add(update)
            note(f"acknowledged-{account}", first + step)
        acknowledged = notes(f"acknowledged-{account}")
        for fault in ledger_faults(table.read(), acknowledged):
            require(False, fault)
        note(f"tickets-{account}", int(tickets.fetch_add(1)))
        if step % 4 == 0:
            with task.lock("gate"), open("gate", "w") as gate:
                try:
                    fcntl.flock(gate, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    require(False, "two tasks held the lock")
                guarded.assign(count := guarded.read() + 1)
                note(f"guarded-{account}", int(count))
        note(f"working-{task.index}")
        if last:
            return


def meetings(task, via):
    for step in itertools.count():
        said = task.gather("step", [step, task.rank, os.path.exists("finish")], via=via)
        require([s[:2] for s in said] == [[step, r] for r in range(WORKERS)], f"{step}: {said}")
        note(f"working-{task.index}")
        if any(finish for *_, finish in said):
            return
        yield step


def training(task, rows):
    import tensorflow as tf

    weights = tf.Variable(tf.zeros((rows, CELLS)))
    shared = task.share([weights])
    for step in meetings(task, "auto"):
        weights.assign_add(tf.fill(weights.shape, task.rank + 1.0))
        shared.sync()
        error = abs(weights.numpy() / (2 * (step + 1)) - 1).max()
        require(error < 1e-4, f"the weights of step {step} are off by {error}")


def straggler():
    """Makes the shutdown long enough to be hit, and leaves a daemon for the teardown to find."""
    signal.signal(signal.SIGTERM, lambda *_: (note("stopping"), time.sleep(0.3), sys.exit(0)))
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
    note("straggling")
    signal.pause()


if __name__ == "__main__":
    kind, size = sys.argv[1], int(sys.argv[2])
    if kind == "straggler":
        straggler()
    elif kind in ("ledger", "training"):
        {"ledger": ledger, "training": training}[kind](tfcluster.current_task(), size)
    else:
        list(meetings(tfcluster.current_task(), "server" if kind == "server" else "auto"))
