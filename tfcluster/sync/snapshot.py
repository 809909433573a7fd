"""The values of many variables at one instant, across all servers.

One step takes every mutex that a writer would need, on every server, and only then gives each
block's buffer a second name. That copies nothing until a block is next written.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tfcluster.errors import ClusterTimeout
from tfcluster.names import INTERNAL
from tfcluster.sync import graph, split_steps, transport
from tfcluster.sync.client import Client
from tfcluster.sync.graph import Tensor, after, feed, raw
from tfcluster.sync.layout import Block, Layout
from tfcluster.sync.lines import Line
from tfcluster.sync.link import Array, ints, strings
from tfcluster.sync.servers import Deadline
from tfcluster.sync.session import Plan
from tfcluster.sync.split_store import SplitStore

Dtypes = tuple[np.dtype[Any], ...]


class Snapshot:
    def __init__(self, client: Client) -> None:
        self.layouts: dict[str, Layout] = {}
        self._client, self._servers = client, client.servers
        self._kept: set[tuple[int, str]] = set()

    def read(self, name: str) -> Array:
        layout = self.layouts[name]
        out = np.empty(layout.matrix, layout.dtype)

        def fetch(server: int, line: Line) -> None:
            cargo = [(self._copy_of(block), out[block.where]) for block in layout.blocks_on(server)]
            self._client.mover.get(line, self._servers.links[server], cargo)

        calls = [(self._servers.links[each], partial(fetch, each)) for each in layout.servers]
        self._servers.call_each(calls, self._servers.deadline())
        return out.reshape(layout.shape)

    def take(self, deadline: Deadline) -> None:
        listed = self._list()
        while True:
            self.layouts = listed
            whole = self._try(deadline)
            # A variable that was made meanwhile may be older than an update that we have.
            if (listed := self._list()).keys() == self.layouts.keys() and whole:
                return
            if deadline.left <= 0:
                raise ClusterTimeout(
                    f"{self._servers.task} found no moment to save in {deadline.waited:.1f} s, "
                    "since variables kept being created. Save once they all exist."
                )

    def drop(self, deadline: Deadline) -> None:
        def destroy(server: int, line: Line) -> None:
            names = [name for holder, name in self._kept if holder == server]
            transport.destroy(line, self._servers.links[server], names)

        calls = [(link, partial(destroy, i)) for i, link in enumerate(self._servers.links)]
        self._servers.call_each(calls, deadline)

    def _list(self) -> dict[str, Layout]:
        layouts = self._client.catalog.layouts()
        return {name: each for name, each in layouts.items() if not name.startswith(INTERNAL)}

    def _copy_of(self, block: Block) -> str:
        # The same at every save, so that the next one clears up after a saver that was killed.
        text = f"{self._servers.task} {block.name}".encode()
        return "saved/" + hashlib.blake2b(text, digest_size=13).hexdigest()

    def _try(self, deadline: Deadline) -> bool:
        span, layouts = self._servers.span, self.layouts.values()
        dtypes = tuple(sorted({each.dtype for each in layouts}, key=str))
        stores = [s for s in map(self._client.catalog.store, layouts) if isinstance(s, SplitStore)]
        feeds = []
        for index, link in enumerate(self._servers.links):
            for dtype in dtypes:
                group = [
                    b for each in layouts if each.dtype == dtype for b in each.blocks_on(index)
                ]
                pairs = [(block.name, self._copy_of(block)) for block in group]
                self._kept.update((index, copy) for _, copy in pairs)
                handles = strings([link.handle(name) for pair in pairs for name in pair])
                feeds.append(handles.reshape(len(pairs), 2))
        program, gates = (_freeze, span.tasks, dtypes), ints(*(s.gate for s in stores))
        before, later, *intruders = self._servers.call(
            span, lambda line: span.run(line, program, gates, *feeds), deadline
        )
        settled = [store.settle(gate, deadline) for store, gate in zip(stores, later, strict=True)]
        return all(settled) and list(before) == list(later) and not any(intruders)


@contextmanager
def snapshot(client: Client) -> Iterator[Snapshot]:
    taken, deadline = Snapshot(client), client.servers.deadline()
    try:
        taken.take(deadline)
        yield taken
    except BaseException as error:
        client.servers.clean_up(deadline, taken.drop, error)
        raise
    taken.drop(client.servers.deadline())


def _freeze(tasks: tuple[str, ...], dtypes: Dtypes) -> Plan:
    """Fetches the gates before and after, and how many steps got in past a faulty mutex."""
    sections = graph.BRIEF, graph.BULK
    with split_steps.on(tasks, 0):
        gates = feed(tf.int64)
        parts = [[feed(tf.string, [None, 2]) for _ in dtypes] for _ in tasks]
        feeds = [gates, *(each for part in parts for each in part)]
        with after(*feeds):
            turn = graph.mutex(split_steps.QUEUE)
        with after(turn):
            before = graph.texts().get(gates)
    locks, held, intruders, done = [], [], [], []
    for index in range(len(tasks)):
        with split_steps.on(tasks, index), after(before):
            locks.append([graph.mutex(section) for section in sections])
            with after(*locks[-1]):
                held.append(tf.add_n([graph.occupants(section).size() for section in sections]))
    for index, part in enumerate(parts):
        with split_steps.on(tasks, index):
            with after(*held):
                copies = list(map(_alias_each, part, dtypes))
            with after(*held, *copies):
                inside = [graph.occupants(section).size() for section in sections]
            intruders.append(tf.add_n([held[index], *inside]))
            with after(intruders[-1]):
                done += [raw.ConsumeMutexLock(mutex_lock=lock) for lock in locks[index]]
    with split_steps.on(tasks, 0):
        with after(*done):
            later = graph.texts().get(gates)
        with after(later):
            return feeds, [before, later, *intruders, raw.ConsumeMutexLock(mutex_lock=turn)]


def _alias_each(pairs: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """A loop, since a server keeps every graph, and ops of its own would cost a block 40 KB."""
    pairs = raw.Identity(input=pairs)  # on this server, and after all that it must follow
    count = tf.shape(pairs)[0]

    def alias(index: Tensor) -> list[Tensor]:
        with after(*split_steps.alias(tf.gather(pairs, index), 1, dtype)):
            return [index + 1]

    return tf.while_loop(lambda index: index < count, alias, [tf.constant(0)])[0]
