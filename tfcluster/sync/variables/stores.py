"""Finds the store of a variable, and makes and deletes variables without a claim.

A deletion takes three steps, and whoever finds one unfinished completes it:

1. The entry is marked as deleted, so that no task opens or saves the variable.
2. Its blocks are destroyed. From then on every step of an old handle fails.
3. The mark is removed, and the name is free.
"""

from collections.abc import Mapping
from functools import partial

from tfcluster.sync.operations.call_threads import CallThread, key_of
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.operations.operation import undoing
from tfcluster.sync.primitives.register import Document, all_documents, fill_empty
from tfcluster.sync.rpc.servers import Servers
from tfcluster.sync.transport import block_io
from tfcluster.sync.transport.block_io import Transport
from tfcluster.sync.transport.shared_memory.leases import SharedMemory
from tfcluster.sync.values.arrays import Array
from tfcluster.sync.values.layout import Layout
from tfcluster.sync.variables import entries, placement
from tfcluster.sync.variables.storage.sharded_store import ShardedStore
from tfcluster.sync.variables.storage.single_store import SingleStore
from tfcluster.sync.variables.storage.store import Store


class Stores:
    """The methods that take a deadline are parts of an operation."""

    def __init__(self, servers: Servers, transport: Transport, segments: SharedMemory) -> None:
        self.servers = servers
        self._transport, self._segments = transport, segments
        self._sharded: dict[str, ShardedStore] = {}  # kept by name, for the stages that they reuse

    def get(self, name: str, layout: Layout) -> Store:
        if len(layout.blocks) == 1:
            return SingleStore(self.servers, layout, self._transport, self._segments)
        store = self._sharded.get(name)
        if store is None or store.layout.id != layout.id:
            store = self._sharded[name] = ShardedStore(
                self.servers, layout, self._transport, self._segments
            )
        return store

    def layouts(self, deadline: Deadline) -> dict[str, Layout]:
        found = all_documents(self.servers, entries.TABLE, deadline)
        for entry in found:
            self.finish_deletion(entry, deadline)
        return entries.layouts_in(found)

    def exists(self, name: str, layout: Layout, deadline: Deadline) -> bool:
        return entries.holds(entries.register_of(self.servers, name).read(deadline), layout)

    def create_small(self, values: Mapping[str, Array], deadline: Deadline) -> set[str]:
        """Makes many in a few steps. Returns those that it made: no task had asked for them."""
        kinds = [(value.shape, value.dtype) for value in values.values()]
        layouts = dict(zip(values, placement.place(self.servers, kinds, deadline), strict=True))

        def put(server: int, thread: CallThread) -> None:
            arrays = [
                (block.name, values[name].reshape(layout.matrix))
                for name, layout in layouts.items()
                for block in layout.blocks_on(server)
            ]
            block_io.put_small(thread, self.servers.links[server], arrays)

        documents = {key_of(name): entries.published(name, each) for name, each in layouts.items()}
        with undoing(partial(self._destroy_unpublished, layouts)):
            self.servers.call_on_all(put, deadline)
            filled = fill_empty(self.servers, entries.TABLE, documents, deadline)
            if not all(filled):
                self._destroy_unpublished(layouts, deadline)
        return {name for name, made in zip(layouts, filled, strict=True) if made}

    def delete(self, name: str, layout: Layout, deadline: Deadline) -> None:
        register = entries.register_of(self.servers, name)

        def mark(entry: Document) -> Document:
            return {"deleted": entry} if entries.holds(entry, layout) else entry

        with undoing(lambda until: self.finish_deletion(register.read(until), until)):
            self.finish_deletion(register.update(mark, deadline), deadline)

    def finish_deletion(self, entry: Document, deadline: Deadline) -> Document:
        """Returns the entry as it is afterwards."""
        if not (deleted := entry.get("deleted")):
            return entry

        def unmark(entry: Document) -> Document:
            return {k: v for k, v in entry.items() if (k, v) != ("deleted", deleted)}

        name, layout = deleted["variable"], Layout.from_document(deleted["layout"])
        self.get(name, layout).destroy(deadline)
        self._sharded.pop(name, None)
        entry = entries.register_of(self.servers, name).update(unmark, deadline, entry)
        placement.unplace(self.servers, layout, deadline)
        return entry

    def _destroy_unpublished(self, layouts: dict[str, Layout], deadline: Deadline) -> None:
        live = {layout.id for layout in self.layouts(deadline).values()}
        unused = [layout for layout in layouts.values() if layout.id not in live]

        def destroy(server: int, thread: CallThread) -> None:
            names = [block.name for layout in unused for block in layout.blocks_on(server)]
            block_io.destroy(thread, self.servers.links[server], names)

        self.servers.call_on_all(destroy, deadline)
