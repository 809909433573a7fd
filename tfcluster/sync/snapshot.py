"""The values of many variables at one instant, across all servers.

One step takes every mutex that a writer would need, on every server, and only then gives each
block's buffer a second name. That copies nothing until a block is next written.
"""

import hashlib
from collections import Counter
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
from tfcluster.sync.graph import after, feed, raw
from tfcluster.sync.layout import Block, Layout
from tfcluster.sync.lines import Line
from tfcluster.sync.link import Array, ints, strings
from tfcluster.sync.servers import Deadline
from tfcluster.sync.session import Plan
from tfcluster.sync.split_store import SplitStore

Counts = tuple[tuple[np.dtype[Any], int], ...]
"""How many blocks of each dtype one server has."""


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
        span, layouts = (
            self._servers.span,
            sorted(self.layouts.values(), key=lambda x: x.dtype.name),
        )
        stores = [s for s in map(self._client.catalog.store, layouts) if isinstance(s, SplitStore)]
        counts, feeds = [], []
        for index, link in enumerate(self._servers.links):
            blocks = [(each.dtype, block) for each in layouts for block in each.blocks_on(index)]
            counts.append(tuple(Counter(dtype for dtype, _ in blocks).items()))
            for dtype, _ in counts[-1]:
                group = [block for kind, block in blocks if kind == dtype]
                copies = [self._copy_of(block) for block in group]
                self._kept.update((index, name) for name in copies)
                feeds.append(strings([*map(link.handle, [b.name for b in group] + copies)]))
        program, gates = (_freeze, span.tasks, tuple(counts)), ints(*(s.gate for s in stores))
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


def _freeze(tasks: tuple[str, ...], counts: tuple[Counts, ...]) -> Plan:
    """Fetches the gates before and after, and how many steps got in past a faulty mutex."""
    sections = graph.BRIEF, graph.BULK
    with split_steps.on(tasks, 0):
        gates = feed(tf.int64)
        parts = [[feed(tf.string) for _ in kinds] for kinds in counts]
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
    for index, (kinds, part) in enumerate(zip(counts, parts, strict=True)):
        with split_steps.on(tasks, index):
            with after(*held):
                pairs = zip(kinds, part, strict=True)
                copies = [op for (dtype, n), at in pairs for op in split_steps.alias(at, n, dtype)]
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
