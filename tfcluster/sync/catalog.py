"""Finds a variable by its name: as it is, by creating it, or by waiting for its creator."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tfcluster.errors import ClusterTimeout, TFClusterError
from tfcluster.sync import arrays, barrier
from tfcluster.sync.activity import Waiting
from tfcluster.sync.arrays import Shape
from tfcluster.sync.bells import RECHECK, Bells
from tfcluster.sync.cells import Cell, Document, documents_with
from tfcluster.sync.initializer import HEARTBEAT, Initial, Initializer
from tfcluster.sync.layout import Layout
from tfcluster.sync.lines import key_of
from tfcluster.sync.servers import Deadline, Servers
from tfcluster.sync.single_store import SingleStore
from tfcluster.sync.split_store import SplitStore
from tfcluster.sync.store import Store
from tfcluster.sync.transport import BULK_BYTES, Transport
from tfcluster.sync.variable import Variable
from tfcluster.sync.windows.leases import Windows

SILENCE = 10.0
"""An initializer without a heartbeat for this long loses its claim, or sooner where the timeout is
short. Without the launcher's news, nothing else shows that it died."""

_log = logging.getLogger("tfcluster")


class Catalog:
    def __init__(self, servers: Servers, bells: Bells, mover: Transport, windows: Windows) -> None:
        self._windows = windows
        self._servers, self._bells, self._mover = servers, bells, mover
        self._stores: dict[str, Store] = {}
        self._initializing: set[tuple[str, int]] = set()
        self._silences: dict[str, tuple[Document, float, float]] = {}

    def layouts(self) -> dict[str, Layout]:
        entries = documents_with(self._servers, "variable", self._servers.deadline())
        entries.sort(key=lambda entry: entry["variable"])
        return {entry["variable"]: Layout.from_document(entry["layout"]) for entry in entries}

    def open(self, name: str, initial: Any, shape: Any, dtype: Any, consistent: bool) -> Variable:
        shape = None if shape is None else arrays.checked_shape(name, shape)
        dtype = None if dtype is None else arrays.checked_dtype(name, dtype)
        make: Callable[[], Initial] | None = None
        if callable(initial):
            make = partial(self._call_initializer, name, initial, shape, dtype)
        elif initial is not None:
            value, shape, dtype = _initial(name, initial, shape, dtype)
            make = partial(_given, value, shape, dtype)
        elif shape is not None and dtype is not None:
            make = partial(_given, None, shape, dtype)
        if (name, threading.get_ident()) in self._initializing:
            raise TFClusterError(
                f'The initializer of variable "{name}" on {self._servers.task} asks for that same '
                "variable, and would wait for itself."
            )
        layout = Layout.from_document(self._find(name, make)["layout"])
        if shape is not None and shape != layout.shape:
            raise ValueError(
                f'Variable "{name}" has shape {layout.shape}, but {self._servers.task} asks for '
                f"shape {shape}. Make the tasks agree, or use another name."
            )
        if dtype is not None and dtype != layout.dtype:
            raise TypeError(
                f'Variable "{name}" has dtype {layout.dtype}, but {self._servers.task} asks for '
                f"dtype {dtype}. Make the tasks agree, or use another name."
            )
        for server in layout.servers:
            self._servers.links[server].check()
        return Variable(name, self.store(layout), consistent)

    def store(self, layout: Layout) -> Store:
        if layout.id not in self._stores:
            self._stores[layout.id] = (
                SingleStore(self._servers, layout)
                if len(layout.blocks) == 1 and layout.nbytes <= BULK_BYTES
                else SplitStore(self._servers, layout, self._mover, self._windows)
            )
        return self._stores[layout.id]

    def _call_initializer(
        self, name: str, function: Callable[[], Any], shape: Shape | None, dtype: Any
    ) -> Initial:
        running = name, threading.get_ident()
        self._initializing.add(running)
        try:
            value = function()
        finally:
            self._initializing.discard(running)
        if value is None:
            raise TypeError(f'The initializer of variable "{name}" returned None, not a value.')
        return _initial(name, value, shape, dtype)

    def _find(self, name: str, make: Callable[[], Initial] | None) -> Document:
        cell, deadline = Cell(self._servers, key_of("variable", name)), self._servers.deadline()
        entry = cell.read(deadline)
        while "variable" not in entry:
            if make is None or "claim" in entry:
                with Waiting("variable", name) as waiting:
                    entry = self._wait(waiting, cell, make is not None, deadline)
            if make is not None and "variable" not in entry:
                initializer = Initializer(self._servers, self._bells, self._mover, name, cell)
                entry = initializer.run(entry.get("claim"), make)
        return entry

    def _wait(self, waiting: Waiting, cell: Cell, can_create: bool, deadline: Deadline) -> Document:
        """Returns the entry once the variable exists, or it is this task's turn to create it."""
        name, bell = waiting.name, self._bells.take(deadline)
        claim: Document | None = None
        warned = False
        limit = min(SILENCE, max(self._servers.timeout / 2, 3 * HEARTBEAT))

        def enlist(entry: Document) -> Document:
            waiters = entry.get("waiters", [])
            if "variable" in entry or bell.address in waiters:
                return entry
            return entry | {"waiters": [*waiters, bell.address]}

        def vacant() -> bool:
            return can_create and (
                claim is None or self._servers.has_died(claim["task"], claim["attempt"])
            )

        try:
            while True:
                entry = cell.update(enlist, deadline)
                claim = entry.get("claim")
                silent = can_create and self._silence(name, claim) >= limit
                if "variable" in entry or vacant() or silent:
                    return entry
                if deadline.left <= 0:
                    raise self._timeout_error(name, claim, deadline.waited)
                if not warned and deadline.waited >= barrier.SLOW_WAIT:
                    warned = True
                    _log.warning(
                        'Variable "%s" has waited over %.0f s for %s to create it.',
                        *(name, deadline.waited, claim["task"] if claim else "another task"),
                    )
                waiting.on([claim["task"]] if claim else [])
                self._bells.wait(bell, deadline.nap(RECHECK), vacant)
        finally:
            self._bells.give_back(bell)

    def _silence(self, name: str, claim: Document | None) -> float:
        """For how long this claim has been seen unchanged, in this wait and in earlier ones."""
        now = self._servers.peers.clock()
        if claim is None:
            self._silences.pop(name, None)
            return 0.0
        known, seen, silence = self._silences.get(name, (None, now, 0.0))
        # A long gap between two looks may be the server's, and then no heartbeat could land.
        silence = silence + min(now - seen, 1.5 * RECHECK) if claim == known else 0.0
        self._silences[name] = claim, now, silence
        return silence

    def _timeout_error(self, name: str, claim: Document | None, waited: float) -> ClusterTimeout:
        start = f'{self._servers.task} waited {waited:.1f} s for variable "{name}", but'
        if claim is None:
            return ClusterTimeout(
                f"{start} no task created it. Check the name, or pass an initial value, or both "
                "a shape and a dtype."
            )
        return ClusterTimeout(
            f"{start} {claim['task']} did not finish initializing it. Check on that task, and "
            "that no two initializers wait for each other, or raise the `sync` timeout."
        )


def _initial(name: str, value: Any, shape: Shape | None, dtype: Any) -> Initial:
    array = np.asarray(value)
    shape = array.shape if shape is None else shape
    dtype = arrays.checked_dtype(name, array.dtype) if dtype is None else dtype
    return arrays.converted(name, array, shape, dtype), shape, dtype


def _given(value: Any, shape: Shape, dtype: Any) -> Initial:
    return value, shape, dtype
