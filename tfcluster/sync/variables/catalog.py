"""Finds a variable by its name: as it is, by creating it, or by waiting for its creator."""

import logging
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tfcluster.errors import ClusterTimeout, OutOfMemory, TFClusterError
from tfcluster.sync import barrier
from tfcluster.sync.errors import explain_memory
from tfcluster.sync.operations.activity import Waiting
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.operations.operation import VARIABLES, Operation
from tfcluster.sync.operations.scopes import Scope
from tfcluster.sync.primitives.register import Document, Register
from tfcluster.sync.primitives.wake_up import RECHECK, WakeUpQueues
from tfcluster.sync.values import arrays
from tfcluster.sync.values.arguments import checked_name
from tfcluster.sync.values.arrays import Array, Shape
from tfcluster.sync.values.layout import Layout, is_sharded
from tfcluster.sync.variable import Variable
from tfcluster.sync.variables import entries
from tfcluster.sync.variables.initializer import HEARTBEAT_INTERVAL, Initial, Initializer
from tfcluster.sync.variables.stores import Stores

HEARTBEAT_TIMEOUT = 10.0
"""An initializer without a heartbeat for this long loses its claim, or sooner where the timeout is
short. Without a launcher, nothing else shows that it died."""

_log = logging.getLogger("tfcluster")


class Catalog:
    def __init__(self, stores: Stores, wake_ups: WakeUpQueues) -> None:
        self._servers, self._stores, self._wake_ups = stores.servers, stores, wake_ups
        self._initializing: dict[tuple[str, int], Scope] = {}  # by name and thread
        self._heartbeats: dict[str, tuple[Document, float, float]] = {}  # claim, when seen, age

    def open(self, name: str, initial: Any, shape: Any, dtype: Any, consistent: bool) -> Variable:
        shape = None if shape is None else arrays.checked_shape(name, shape)
        dtype = None if dtype is None else arrays.checked_dtype(name, dtype)
        make: Callable[[], Initial] | None = None
        if callable(initial):
            make = partial(_call_initializer, name, initial, shape, dtype)
        elif initial is not None:
            value, shape, dtype = _initial(name, initial, shape, dtype)
            make = partial(_given, value, shape, dtype)
        elif shape is not None and dtype is not None:
            make = partial(_given, None, shape, dtype)
        if (running := self._initializing.get((name, threading.get_ident()))) and not running.over:
            raise TFClusterError(
                f'The initializer of variable "{name}" on {self._servers.task} asks for that same '
                "variable, and would wait for itself."
            )
        layout = Layout.from_document(self._find_or_create(name, make)["layout"])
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
        return Variable(name, self._stores, layout, consistent)

    def assign_all(
        self, values: Mapping[str, Array], existing: Mapping[str, Layout], deadline: Deadline
    ) -> None:
        """A variable that is created here is never seen with another value."""
        new = {n: v for n, v in values.items() if n not in existing and not is_sharded(v.nbytes)}
        for name, value in new.items():
            arrays.checked_dtype(checked_name("variable", name), value.dtype)
        created = self._stores.create_small(new, deadline) if new else set()

        def initial(name: str) -> Array:
            created.add(name)
            return values[name]

        for name, value in values.items():
            if name in existing:
                Variable(name, self._stores, existing[name], True).assign(value)
            elif name not in created:
                variable = self.open(name, partial(initial, name), value.shape, value.dtype, True)
                if name not in created:
                    variable.assign(value)

    def _find_or_create(self, name: str, make: Callable[[], Initial] | None) -> Document:
        topic, deadline = (*VARIABLES, name), self._servers.deadline()
        while True:
            find = partial(self._find, name, bool(make))
            entry = self._servers.perform(topic, find, deadline, writes=False)
            if make and "variable" not in entry:
                entry = self._initialize(name, entry.get("claim"), make)
            if "variable" in entry:
                return entry

    def _initialize(
        self, name: str, claim: Document | None, make: Callable[[], Initial]
    ) -> Document:
        """`make` runs in the caller's thread, where it can be interrupted and has its context."""
        servers, topic, caller = self._servers, (*VARIABLES, name), (name, threading.get_ident())
        initializer = Initializer(servers, self._wake_ups, partial(self._stores.get, name), name)
        claiming = Operation(servers, topic, partial(initializer.claim, claim), servers.deadline())
        with claiming as entry:
            if not initializer.has_claim(entry):
                return entry
            self._initializing[caller] = claiming.scope
            try:
                initial = make()
            finally:
                del self._initializing[caller]
            try:
                return servers.perform(topic, partial(initializer.publish, initial))
            except OutOfMemory as error:
                raise explain_memory(error, f'variable "{name}"') from None

    def _find(self, name: str, can_create: bool, deadline: Deadline) -> Document:
        """Returns the entry once the variable exists, or this task may try to create it."""
        register = entries.register_of(self._servers, name)
        entry = self._stores.finish_deletion(register.read(deadline), deadline)
        if "variable" not in entry and (not can_create or "claim" in entry):
            with Waiting("variable", name) as waiting:
                entry = self._wait(waiting, register, can_create, deadline)
        return entry

    def _wait(
        self, waiting: Waiting, register: Register, can_create: bool, deadline: Deadline
    ) -> Document:
        name, wake_up = waiting.name, self._wake_ups.take(deadline)
        claim: Document | None = None
        warned = False
        limit = min(HEARTBEAT_TIMEOUT, max(self._servers.timeout / 2, 3 * HEARTBEAT_INTERVAL))

        def enlist(entry: Document) -> Document:
            waiters = entry.get("waiters", [])
            if "variable" in entry or wake_up.address in waiters:
                return entry
            return entry | {"waiters": [*waiters, wake_up.address]}

        def vacant() -> bool:
            return can_create and (claim is None or self._servers.has_died(claim["owner"]))

        try:
            while True:
                entry = register.update(enlist, deadline)
                claim = entry.get("claim")
                silent = can_create and self._heartbeat_age(name, claim) >= limit
                if "variable" in entry or vacant() or silent:
                    return entry
                if deadline.left <= 0:
                    raise self._timeout_error(name, claim, deadline.waited)
                if not warned and deadline.waited >= barrier.SLOW_WAIT:
                    warned = True
                    _log.warning(
                        'Variable "%s" has waited over %.0f s for %s to create it.',
                        *(name, deadline.waited, claim["owner"][0] if claim else "another task"),
                    )
                waiting.on([claim["owner"][0]] if claim else [])
                self._wake_ups.wait(wake_up, deadline.sleep_time(RECHECK), vacant)
        finally:
            self._wake_ups.give_back(wake_up)

    def _heartbeat_age(self, name: str, claim: Document | None) -> float:
        """For how long this claim has been seen unchanged, in this wait and in earlier ones."""
        now = self._servers.peers.clock()
        if claim is None:
            self._heartbeats.pop(name, None)
            return 0.0
        known, seen, age = self._heartbeats.get(name, (None, now, 0.0))
        # A long gap between two looks may be the server's, and then no heartbeat could land.
        age = age + min(now - seen, 1.5 * RECHECK) if claim == known else 0.0
        self._heartbeats[name] = claim, now, age
        return age

    def _timeout_error(self, name: str, claim: Document | None, waited: float) -> ClusterTimeout:
        start = f'{self._servers.task} waited {waited:.1f} s for variable "{name}", but'
        if claim is None:
            return ClusterTimeout(
                f"{start} no task created it. Check the name, or pass an initial value, or both "
                "a shape and a dtype."
            )
        return ClusterTimeout(
            f"{start} {claim['owner'][0]} did not finish initializing it. Check on that task, and "
            "that no two initializers wait for each other, or raise the `sync` timeout."
        )


def _call_initializer(
    name: str, function: Callable[[], Any], shape: Shape | None, dtype: Any
) -> Initial:
    if (value := function()) is None:
        raise TypeError(f'The initializer of variable "{name}" returned None, not a value.')
    return _initial(name, value, shape, dtype)


def _initial(name: str, value: Any, shape: Shape | None, dtype: Any) -> Initial:
    array = np.asarray(value)
    shape = array.shape if shape is None else shape
    dtype = arrays.checked_dtype(name, array.dtype) if dtype is None else dtype
    return arrays.converted(name, array, shape, dtype), shape, dtype


def _given(value: Any, shape: Shape, dtype: Any) -> Initial:
    return value, shape, dtype
