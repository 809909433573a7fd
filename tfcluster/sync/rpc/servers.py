"""Calls on the servers that hold shared state: each has a deadline, and a failure has a culprit.

A call is some work on a call thread that runs steps on one link. `watching` has the caller's side.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import tensorflow as tf

from tfcluster.errors import PeerLost, StepFailed
from tfcluster.peers import Owner, Peers
from tfcluster.sync.operations.call_threads import (
    CallThread,
    CallThreadPool,
    WorkItem,
    current_call_thread,
)
from tfcluster.sync.operations.deadline import POLL_INTERVAL, Deadline
from tfcluster.sync.operations.forking import is_unusable_fork
from tfcluster.sync.operations.operation import (
    UNDO_TIMEOUT,
    Operation,
    Topic,
    undo_at_exit,
    undoing,
)
from tfcluster.sync.rpc import graph, watching
from tfcluster.sync.rpc.link import Program, ServerLink, ints
from tfcluster.sync.rpc.session import FeedsAndFetches
from tfcluster.sync.values.arrays import Array

T = TypeVar("T")

_LOCAL_WORK_TIMEOUT = 10.0
"""How long closing waits for an interrupted save to finish a file, and then remove it."""


class Servers:
    """One client's links to all servers, and the call threads that use them."""

    def __init__(
        self, addresses: Mapping[str, str], owner: Owner, peers: Peers, timeout: float
    ) -> None:
        self.owner, self.task = owner, owner.task
        self.peers = peers
        self.timeout = timeout
        self.unsettled: dict[Operation[Any], None] = {}
        """The operations that run or have undos left, oldest first."""
        # A session's own timeout only frees a stuck thread, so it comes after the caller's.
        limit = timeout + 5 * watching.GRACE
        self.links = [ServerLink([name], at, peers, limit) for name, at in addresses.items()]
        self.home = self.links[0]
        """The server of barriers, locks and the catalog."""
        self.spanning = self.home
        """For steps that run on all servers."""
        if len(self.links) > 1:
            self.spanning = ServerLink(list(addresses), self.home.address, peers, limit, self.links)
        # Enough for a save in an exit handler, where Python 3.12 starts no thread.
        self.threads = CallThreadPool(len(self.links) + 2)
        self.watch = watching.CallWatcher(self).watch

    def deadline(self, seconds: float | None = None) -> Deadline:
        return Deadline(self.timeout if seconds is None else seconds, self.peers.clock)

    def has_died(self, owner: Sequence[Any]) -> bool:
        """Whether an `Owner` is known to be dead. Its own successor knows without being told."""
        task, attempt, child = owner
        state = self.peers[task]
        latest = max(state.attempt, self.owner.attempt if task == self.task else 0)
        if latest > attempt or (state.attempt == attempt and not state.alive):
            return True
        return bool(child) and not self.peers[child].alive

    def is_gone(self, server: str) -> bool:
        """Whether it is known to have died or been restarted."""
        try:
            next(link for link in self.links if link.name == server).check()
        except PeerLost:
            return True
        return False

    def perform(
        self,
        topic: Topic,
        work: Callable[[Deadline], T],
        deadline: Deadline | None = None,
        writes: bool = True,
    ) -> T:
        """Does the work as an operation. On a call thread, it is part of the current one."""
        if current_call_thread():
            return work(deadline or self.deadline())
        return self.perform_separately(topic, work, deadline, writes)

    def perform_separately(
        self,
        topic: Topic,
        work: Callable[[Deadline], T],
        deadline: Deadline | None = None,
        writes: bool = True,
    ) -> T:
        """Always as an operation of its own, so that even a call thread can abandon it."""
        with Operation(self, topic, work, deadline or self.deadline(), writes) as result:
            return result

    def call(self, link: ServerLink, work: Callable[[CallThread], T], deadline: Deadline) -> T:
        """For work that runs steps on a link. Raises PeerLost for the server that is at fault."""
        if (thread := current_call_thread()) is None:
            return self.perform((object(),), partial(self.call, link, work), deadline)
        self.threads.check()
        self.check(link)
        thread.item.call = watching.CallInFlight(link, deadline)
        try:
            return work(thread)
        except StepFailed:
            if len(link.tasks) > 1:
                self.ping_all(self.deadline(0))
            raise
        except PeerLost:
            # Prefer the launcher's report, which says how the server died.
            self.check(link)
            raise
        finally:
            thread.item.call = None

    def run(
        self, link: ServerLink, program: Program, deadline: Deadline, *feeds: Array
    ) -> list[Any]:
        """A call of one step, which must be safe to repeat."""
        return self.call(link, lambda thread: link.run(thread, program, *feeds), deadline)

    def run_once(
        self, link: ServerLink, section: str, thread: CallThread, program: Program, *feeds: Array
    ) -> list[Any]:
        """Within a call, runs a step whose first feed is the step id for `graph.once`."""
        with self.step_id(link, section, thread) as step_id:
            return link.run(thread, program, step_id, *feeds)

    @contextmanager
    def step_id(self, link: ServerLink, section: str, thread: CallThread) -> Iterator[Array]:
        """Within a call, the id for `graph.once` of the one step that the block runs.

        If no answer comes, the step may still be on its way. The undo then uses up its sequence
        number, so that it has no effect when it arrives.
        """
        step_id = ints(thread.key, thread.next_sequence_number())

        def void(thread: CallThread) -> None:
            link.run(thread, (_void_step, section), step_id)

        with undoing(partial(self.call, link, void)):
            yield step_id

    def call_each(
        self, calls: Sequence[tuple[ServerLink, Callable[[CallThread], T]]], deadline: Deadline
    ) -> list[T]:
        """Makes the calls in parallel."""
        if (thread := current_call_thread()) is None:
            return self.perform((object(),), partial(self.call_each, calls), deadline)
        for link, _ in calls:
            self.check(link)
        others: list[tuple[ServerLink, WorkItem[T]]] = []
        try:
            others.extend(
                (at, self.threads.start(work, thread.item.scope)) for at, work in calls[1:]
            )
            results = [self.call(link, work, deadline) for link, work in calls[:1]]
            for link, item in others:
                results.append(self.call(link, partial(self._result, link, item), deadline))
            return results
        except BaseException:
            for link, item in others:
                item.abandon()
                if thread.item.undos:  # no step that is still on its way may land after them
                    undo_at_exit(partial(self.call, link, partial(self._join, link, item)))
            raise

    def call_on_all(self, work: Callable[[int, CallThread], T], deadline: Deadline) -> list[T]:
        """Calls each server in parallel. The work is given its number."""
        calls = [(link, partial(work, index)) for index, link in enumerate(self.links)]
        return self.call_each(calls, deadline)

    def ping_all(self, deadline: Deadline) -> None:
        self.call_each([(link, link.ping) for link in self.links], deadline)

    def check(self, link: ServerLink) -> None:
        """Raises PeerLost if one of the link's servers is known to have died."""
        for each in link.parts:
            each.check()

    def pause_with_caller(self) -> None:
        """Waits while this call thread's caller does not run, as when that is in the debugger."""
        thread = current_call_thread()
        while thread and time.monotonic() - thread.item.last_watched > 5 * POLL_INTERVAL:
            self.threads.check()
            time.sleep(POLL_INTERVAL / 5)

    def wait_for_call(self, item: WorkItem[Any], deadline: Deadline) -> None:
        """Waits for another thread's call as if it were this one's, so a silent server is named."""

        def wait(thread: CallThread) -> None:
            while item.call is call:
                self.threads.check()
                self.check(call.link)
                time.sleep(POLL_INTERVAL / 5)

        if call := item.call:
            self.call(call.link, wait, deadline)

    def close(self) -> None:
        if self.threads.closed or is_unusable_fork():
            return
        self._await_undos()
        # Lets the wake-up that follows the release of a lock go out.
        self.threads.drain(POLL_INTERVAL)
        # A thread that returns from TensorFlow while the interpreter exits can abort the process.
        self.threads.close(
            [partial(_close, link) for link in {*self.links, self.spanning}], UNDO_TIMEOUT
        )

    def _await_undos(self) -> None:
        began = time.monotonic()
        while over := [each for each in tuple(self.unsettled) if each.scope.over]:
            local = any(each.works_locally for each in over)
            if time.monotonic() - began > (_LOCAL_WORK_TIMEOUT if local else UNDO_TIMEOUT):
                return
            time.sleep(0.002)

    def _join(self, link: ServerLink, item: WorkItem[Any], thread: CallThread) -> None:
        while not item.wait(POLL_INTERVAL):
            self.threads.check()
            self.check(link)

    def _result(self, link: ServerLink, item: WorkItem[T], thread: CallThread) -> T:
        self._join(link, item, thread)
        return item.take_result()


def _void_step(section: str) -> FeedsAndFetches:
    step_id = graph.feed(tf.int64)
    void = partial(graph.once, section, step_id, lambda: [])
    return [step_id], [graph.exclusive(section, [step_id], lambda: [void()])]


def _close(link: ServerLink, thread: CallThread) -> None:
    link.close()
