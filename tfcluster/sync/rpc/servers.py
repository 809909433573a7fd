"""Calls on the servers that hold shared state: each has a deadline, and a failure has a culprit.

A helper thread makes the calls of an operation, and may hang in one. The thread that waits for the
operation keeps the deadline, and reads the launcher's news.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from tfcluster.errors import PeerLost, StepFailed
from tfcluster.peers import Owner, Peers
from tfcluster.sync.operations.activity import Waiting
from tfcluster.sync.operations.call_threads import (
    CallThread,
    CallThreadPool,
    WorkItem,
    current_line,
)
from tfcluster.sync.operations.deadline import GLANCE, Deadline
from tfcluster.sync.operations.forking import is_unusable_fork
from tfcluster.sync.operations.operation import PARTING, Operation, Topic, undo_at_exit, undoing
from tfcluster.sync.rpc import graph
from tfcluster.sync.rpc.link import Program, ServerLink, ints
from tfcluster.sync.rpc.session import FeedsAndFetches
from tfcluster.sync.values.arrays import Array

T = TypeVar("T")

GRACE = 2.0
"""The time that a server always gets to answer, so that a short wait does not slander it."""

_INTRODUCTION = 30.0
"""The time that servers get to find each other, once each of them answers us."""

_LOCAL_WORK_TIMEOUT = 10.0
"""How long closing waits for an interrupted save to finish a file, and then remove it."""


class _CallInFlight(NamedTuple):
    link: ServerLink
    deadline: Deadline


class Servers:
    def __init__(
        self, addresses: Mapping[str, str], owner: Owner, peers: Peers, timeout: float
    ) -> None:
        self.owner, self.task = owner, owner.task
        self.peers = peers
        self.timeout = timeout
        self.unsettled: dict[Operation[Any], None] = {}
        """The operations that run or have undos left, oldest first."""
        patience = timeout + 5 * GRACE
        self.links = [ServerLink([name], at, peers, patience) for name, at in addresses.items()]
        self.home = self.links[0]
        """The server of barriers, locks and the catalog."""
        self.span = self.home
        """For steps that run on all servers."""
        if len(self.links) > 1:
            self.span = ServerLink(list(addresses), self.home.address, peers, patience, self.links)
        # Enough for a save in an exit handler, where Python 3.12 starts no thread.
        self.lines = CallThreadPool(len(self.links) + 2)

    def deadline(self, seconds: float | None = None) -> Deadline:
        return Deadline(self.timeout if seconds is None else seconds, self.peers.clock)

    def has_died(self, owner: Sequence[Any]) -> bool:
        """Whether an `Owner` is known to be dead. Its successor knows that without any news."""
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
        """Does the work as an operation, or on a helper as a part of the one that it is in."""
        if current_line():
            return work(deadline or self.deadline())
        return self.perform_apart(topic, work, deadline, writes)

    def perform_apart(
        self,
        topic: Topic,
        work: Callable[[Deadline], T],
        deadline: Deadline | None = None,
        writes: bool = True,
    ) -> T:
        """Always as an operation of its own, so that even a helper can walk away from it."""
        with Operation(self, topic, work, deadline or self.deadline(), writes) as result:
            return result

    def call(self, link: ServerLink, work: Callable[[CallThread], T], deadline: Deadline) -> T:
        """For work that runs steps on a link. Raises PeerLost for the server that is at fault."""
        if (line := current_line()) is None:
            return self.perform((object(),), partial(self.call, link, work), deadline)
        self.lines.check()
        self.check(link)
        line.job.call = _CallInFlight(link, deadline)
        try:
            return work(line)
        except StepFailed:
            if len(link.tasks) > 1:
                self._ping_all()
            raise
        except PeerLost:
            # The launcher's account says how the server died, so it is the better one.
            self.check(link)
            raise
        finally:
            line.job.call = None

    def run_once(
        self, link: ServerLink, section: str, line: CallThread, program: Program, *feeds: Array
    ) -> list[Any]:
        """Within a call, runs a step whose first feed is the receipt for `graph.once`.

        If no answer comes, the step may still be on its way. The undo then uses up its ticket.
        """
        receipt = ints(line.key, line.next_ticket())

        def void(line: CallThread) -> None:
            link.run(line, (_void_ticket, section), receipt)

        with undoing(partial(self.call, link, void)):
            return link.run(line, program, receipt, *feeds)

    def call_each(
        self, calls: Sequence[tuple[ServerLink, Callable[[CallThread], T]]], deadline: Deadline
    ) -> list[T]:
        """Makes the calls in parallel."""
        if (line := current_line()) is None:
            return self.perform((object(),), partial(self.call_each, calls), deadline)
        for link, _ in calls:
            self.check(link)
        others: list[tuple[ServerLink, WorkItem[T]]] = []
        try:
            others.extend((at, self.lines.start(work, line.job.scope)) for at, work in calls[1:])
            results = [self.call(link, work, deadline) for link, work in calls[:1]]
            for link, job in others:
                results.append(self.call(link, partial(self._result, link, job), deadline))
            return results
        except BaseException:
            for link, job in others:
                job.abandon()
                if line.job.undos:  # which a step that is still on its way must not come after
                    undo_at_exit(partial(self.call, link, partial(self._join, link, job)))
            raise

    def call_on_all(self, work: Callable[[int, CallThread], T], deadline: Deadline) -> list[T]:
        """Calls each server in parallel. The work is given its number."""
        calls = [(link, partial(work, index)) for index, link in enumerate(self.links)]
        return self.call_each(calls, deadline)

    def check(self, link: ServerLink) -> None:
        for each in link.parts:
            each.check()

    def watch(self, job: WorkItem[T]) -> T:
        """Waits for a job. Raises if a server that it calls is dead or silent."""
        while not job.wait(GLANCE):
            self.lines.check()
            job.last_watched = time.monotonic()
            if call := job.call:
                with Waiting("server", waited=GLANCE) as waiting:
                    waiting.on(call.link.tasks)
                    self._watch_call(job, call)
        return job.take_result()

    def pause_with_caller(self) -> None:
        """Waits while this helper's caller does not watch it, as when that is in the debugger."""
        line = current_line()
        while line and time.monotonic() - line.job.last_watched > 5 * GLANCE:
            self.lines.check()
            time.sleep(GLANCE / 5)

    def wait_for_call(self, job: WorkItem[Any], deadline: Deadline) -> None:
        """Waits out another helper's call as if it were this one's, so a silent server is named."""

        def wait(line: CallThread) -> None:
            while job.call is call:
                self.lines.check()
                self.check(call.link)
                time.sleep(GLANCE / 5)

        if call := job.call:
            self.call(call.link, wait, deadline)

    def close(self) -> None:
        if self.lines.closed or is_unusable_fork():
            return
        self._await_undos()
        # Lets the ring that follows the release of a lock go out.
        self.lines.drain(GLANCE)
        # A helper that returns from TensorFlow while the interpreter exits can abort the process.
        self.lines.close([partial(_close, link) for link in {*self.links, self.span}], PARTING)

    def _await_undos(self) -> None:
        began = time.monotonic()
        while over := [each for each in tuple(self.unsettled) if each.scope.over]:
            local = any(each.works_locally for each in over)
            if time.monotonic() - began > (_LOCAL_WORK_TIMEOUT if local else PARTING):
                return
            time.sleep(0.002)

    def _join(self, link: ServerLink, job: WorkItem[Any], line: CallThread) -> None:
        while not job.wait(GLANCE):
            self.lines.check()
            self.check(link)

    def _result(self, link: ServerLink, job: WorkItem[T], line: CallThread) -> T:
        self._join(link, job, line)
        return job.take_result()

    def _watch_call(self, job: WorkItem[Any], call: _CallInFlight) -> None:
        link, deadline = call
        answer = self.deadline(max(deadline.left, GRACE - GLANCE))
        doubt = self.deadline(_INTRODUCTION)
        while not job.wait(answer.nap(GLANCE)) and job.call is call:
            job.last_watched = time.monotonic()
            self.check(link)
            self.lines.check()
            if answer.left <= 0:
                # On a busy host, preparing a step for its first use can take all of the grace.
                if (grace := GRACE - GLANCE - (time.monotonic() - link.excused)) <= 0:
                    job.abandon()
                    raise self._silent(link, deadline)
                answer = self.deadline(min(grace, GLANCE))
            if len(link.tasks) > 1 and not link.connected and doubt.left <= 0:
                if self._first_silent() is None and not job.wait(GRACE) and not link.connected:
                    raise self._apart(deadline)
                doubt = self.deadline(_INTRODUCTION)

    def _ping_all(self) -> None:
        self.call_each([(link, link.ping) for link in self.links], self.deadline(0))

    def _first_silent(self) -> ServerLink | None:
        try:
            self._ping_all()
        except PeerLost as error:
            return next(link for link in self.links if link.name == error.task)
        return None

    def _apart(self, deadline: Deadline) -> PeerLost:
        return self.home.lost_error(
            f"A step across {', '.join(self.span.tasks)} did not end within "
            f"{deadline.waited:.1f} s, though each of them answers. Check that {self.home.name} "
            'can reach the others: where a proxy is set, start them with grpc_proxy="". '
            "If they are only busy, raise the `sync` timeout."
        )

    def _silent(self, link: ServerLink, deadline: Deadline) -> PeerLost:
        if len(link.tasks) > 1:
            culprit = self._first_silent()
            if culprit is None:
                return self._apart(deadline)
            link = culprit
        advice = (
            "It is frozen, overloaded or cut off. Check on it, or raise the `sync` timeout."
            if link.connected
            else "Check that it was started, and that it runs a TensorFlow server at that address."
        )
        return link.lost_error(
            f"{link.name}, which holds shared state, did not answer at {link.address} within "
            f"{deadline.waited:.1f} s. {advice}"
        )


def _void_ticket(section: str) -> FeedsAndFetches:
    receipt = graph.feed(tf.int64)
    void = partial(graph.once, section, receipt, lambda: [])
    return [receipt], [graph.exclusive(section, [receipt], lambda: [void()])]


def _close(link: ServerLink, line: CallThread) -> None:
    link.close()
