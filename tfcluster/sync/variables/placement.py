"""Chooses the servers of new variables, so that each holds about as many bytes."""

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfcluster.sync.operations.call_threads import key_of
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.primitives.register import Document, Register
from tfcluster.sync.rpc.servers import Servers
from tfcluster.sync.values import layout as layouts
from tfcluster.sync.values.layout import Layout

ShapeAndDtype = tuple[tuple[int, ...], np.dtype[Any]]


def place(servers: Servers, kinds: Sequence[ShapeAndDtype], deadline: Deadline) -> list[Layout]:
    count = len(servers.links)
    everywhere = [layouts.plan(secrets.token_hex(8), *kind, range(count)) for kind in kinds]
    if count == 1 or all(layouts.is_sharded(each.nbytes) for each in everywhere):
        return everywhere
    placed = list(everywhere)

    def reserve(loads: Document) -> Document:
        held = list(loads.get("bytes", [0] * count))
        for index, each in enumerate(everywhere):
            if not layouts.is_sharded(each.nbytes):
                emptiest = held.index(min(held))
                held[emptiest] += each.nbytes
                placed[index] = layouts.plan(each.id, each.shape, each.dtype, [emptiest])
        return {"bytes": held}

    _loads(servers).update(reserve, deadline)
    return placed


def unplace(servers: Servers, layout: Layout, deadline: Deadline) -> None:
    """Nothing but the balance depends on the loads, so a count that is off does no harm."""

    def release(loads: Document) -> Document:
        held = list(loads["bytes"])
        held[layout.servers[0]] = max(0, held[layout.servers[0]] - layout.nbytes)
        return {"bytes": held}

    if len(layout.servers) < len(servers.links):
        _loads(servers).update(release, deadline)


def _loads(servers: Servers) -> Register:
    return Register(servers, "loads", key_of("bytes"))
