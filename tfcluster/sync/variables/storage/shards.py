"""Where the blocks of a sharded variable lie, and calls on all their servers at once."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from tfcluster.sync.operations.call_threads import CallThread
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.rpc.link import ServerLink, strings
from tfcluster.sync.rpc.servers import Servers
from tfcluster.sync.transport import block_io
from tfcluster.sync.transport.block_io import NamedArrays, Transport
from tfcluster.sync.values.arrays import Array
from tfcluster.sync.values.layout import Block, Layout

Pieces = dict[int, list[Array]]
"""For some servers, an array for each block or each slot of a stage."""

# A get has a copy to overlap, and costs a ps no memory.
_STREAMS: dict[object, int] = {block_io.put: 2, block_io.get: 3}


class Shards:
    def __init__(self, servers: Servers, layout: Layout, transport: Transport) -> None:
        self.layout, self.transport = layout, transport
        self._servers, self._links = servers, servers.links
        self.parts = [layout.blocks_on(server) for server in layout.servers]
        """The blocks on each server."""
        self.count = layout.blocks_per_server
        self.signature = servers.spanning.tasks, self.count, layout.dtype
        """What a step's graph depends on. Variables that agree in it share their steps."""
        self.blocks = [
            [link.handle(block.name) for block in part]
            for link, part in zip(self._links, self.parts, strict=True)
        ]
        """The handles of the blocks on each server."""

    def on_each(
        self, work: Callable[[CallThread, ServerLink, list[Block]], None], deadline: Deadline
    ) -> None:
        def bound(link: ServerLink, part: list[Block]) -> Callable[[CallThread], None]:
            return lambda thread: work(thread, link, part)

        pairs = zip(self._links, self.parts, strict=True)
        self._servers.call_each([(link, bound(link, part)) for link, part in pairs], deadline)

    def cut(self, matrix: Array, servers: Iterable[int]) -> Pieces:
        return {server: [matrix[block.where] for block in self.parts[server]] for server in servers}

    def move(
        self,
        move: Callable[[Transport, CallThread, ServerLink, NamedArrays], None],
        pieces: Pieces,
        deadline: Deadline,
        stage: str | None,
    ) -> None:
        """Puts or gets the pieces of a stage, or of the blocks themselves.

        All servers go at once, and each in a few streams, so that copying overlaps sending.
        """

        def stream(link: ServerLink, todo: Iterator[NamedArrays], thread: CallThread) -> None:
            for batch in todo:
                move(self.transport, thread, link, batch)

        calls: list[tuple[ServerLink, Callable[[CallThread], None]]] = []
        for server, arrays in pieces.items():
            link, part = self._links[server], self.parts[server]
            names = slots_of(stage, len(arrays)) if stage else [block.name for block in part]
            todo = block_io.batches(list(zip(names, arrays, strict=True)))
            calls += [(link, partial(stream, link, iter(todo)))] * min(_STREAMS[move], len(todo))
        self._servers.call_each(calls, deadline)

    def handles(self, stage: str, slots: int) -> list[Array]:
        """For each server, the handles of its blocks and then of its stage."""
        return [
            strings([*blocks, *map(link.handle, slots_of(stage, slots))])
            for link, blocks in zip(self._links, self.blocks, strict=True)
        ]


def slots_of(stage: str, count: int) -> list[str]:
    """The names of the resource variables that make up a stage on each server."""
    return [f"stage/{stage}/{index}" for index in range(count)]
