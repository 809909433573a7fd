"""Kills and pauses the writers of a variable at random points."""

import random
import time
from contextlib import contextmanager

from waiting import until


def acknowledgements(task, folder):
    """The file to which a writer adds one byte after each update."""
    return open(folder / task.name, "ab", buffering=0)


def kill_and_pause_writers(cluster, write, read, folder, *, kills, seed, within):
    """Checks that each update counts once, or not at all if its writer was killed during it.

    All workers but the first `write` for ever, adding 1 each time. The first does `read`, which
    returns the total and raises if it is torn. A kill comes `within` seconds of an update.
    """
    dice, (reader, *writers) = random.Random(seed), cluster.clients
    calls = {writer: writer.submit(write) for writer in writers}

    def acknowledged(writer):
        path = folder / writer.name
        return path.stat().st_size if path.exists() else 0

    def await_progress(writer):
        # Two, so that what a writer does between its updates has been done once too.
        goal = acknowledged(writer) + 2
        until(lambda: calls[writer].done() or acknowledged(writer) >= goal)
        assert not calls[writer].done(), calls[writer].result()

    @contextmanager
    def paused(chosen):
        """They would only burn CPU while a new process prepares its steps."""
        for writer in chosen:
            writer.pause()
        yield
        for writer in chosen:
            writer.resume()

    for writer in writers:
        await_progress(writer)
    with paused(writers):
        reader.run(read)
    for _ in range(kills):
        victim, sleeper, bystander = dice.sample(writers, 3)
        await_progress(victim)
        time.sleep(dice.uniform(0, within))
        victim.kill()
        sleeper.pause()
        reader.run(read)
        await_progress(bystander)
        sleeper.resume()
        with paused([sleeper, bystander]):
            victim.restart()
            calls[victim] = victim.submit(write)
            await_progress(victim)
    for writer in writers:
        await_progress(writer)
        writer.kill()
    total = sum(map(acknowledged, writers))
    assert total <= reader.run(read) <= total + kills + len(writers)
