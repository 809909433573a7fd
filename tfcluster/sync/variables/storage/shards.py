"""Where the blocks of a sharded variable lie, and calls on all their servers at once."""

from collections.abc import Callable, Iterator
from functools import partial

from tfcluster.sync.operations.call_threads import CallThread
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.rpc.link import ServerLink, strings
from tfcluster.sync.rpc.servers import Servers
from tfcluster.sync.transport import block_io
from tfcluster.sync.transport.block_io import NamedArrays
from tfcluster.sync.values.arrays import Array
from tfcluster.sync.values.layout import Block, Layout

_STREAMS = 2


class Shards:
    def __init__(self, servers: Servers, layout: Layout) -> None:
        self.layout = layout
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

    def move(
        self,
        move: Callable[[CallThread, ServerLink, NamedArrays], None],
        matrix: Array,
        deadline: Deadline,
        stage: str | None,
    ) -> None:
        """Moves data between `matrix` and a stage, or the blocks themselves.

        All servers go at once, and each in a few streams, so that copying overlaps sending.
        """

        def stream(link: ServerLink, todo: Iterator[NamedArrays], thread: CallThread) -> None:
            for batch in todo:
                move(thread, link, batch)

        calls: list[tuple[ServerLink, Callable[[CallThread], None]]] = []
        for link, part in zip(self._links, self.parts, strict=True):
            names = slots_of(stage, len(part)) if stage else [block.name for block in part]
            todo = block_io.batches(
                [(n, matrix[b.where]) for n, b in zip(names, part, strict=True)]
            )
            calls += [(link, partial(stream, link, iter(todo)))] * min(_STREAMS, len(todo))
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
