"""Calls on the servers that hold shared state: each has a deadline, and a failure has a culprit."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from tfcluster.clock import Clock
from tfcluster.errors import PeerLost, TFClusterError
from tfcluster.peers import Peers
from tfcluster.sync.activity import Waiting
from tfcluster.sync.failures import Abandoned, StepFailed
from tfcluster.sync.lines import Job, Line, Lines
from tfcluster.sync.link import Link

T = TypeVar("T")

GLANCE = 0.1
"""How often a waiting caller looks at the launcher's news. That costs no call."""

GRACE = 2.0
"""The time that a server always gets to answer, so that a short wait does not slander it."""

_PARTING = 1.0

_INTRODUCTION = 30.0
"""The time that servers get to find each other, once each of them answers us."""


class Deadline:
    """The time that one operation has, and the helpers that it walked away from."""

    __slots__ = ("clock", "seconds", "start", "stragglers")

    def __init__(self, seconds: float, clock: Clock) -> None:
        self.seconds, self.clock = seconds, clock
        self.start = clock()
        self.stragglers: list[Job[Any]] = []

    @property
    def waited(self) -> float:
        return self.clock() - self.start

    @property
    def left(self) -> float:
        return self.seconds - self.waited

    def nap(self, longest: float) -> float:
        """How long to sleep before the next look. A held deadline comes no nearer, however near."""
        return longest if self.clock.held else min(longest, self.left)


class Servers:
    def __init__(
        self, addresses: Mapping[str, str], task: str, attempt: int, peers: Peers, timeout: float
    ) -> None:
        self.task = task
        self.attempt = attempt
        self.peers = peers
        self.timeout = timeout
        self.lines = Lines()
        patience = timeout + 5 * GRACE
        self.links = [Link([name], at, peers, patience) for name, at in addresses.items()]
        self.home = self.links[0]
        """The server of barriers, locks and the catalog."""
        self.span = self.home
        """For steps that run on all servers."""
        if len(self.links) > 1:
            self.span = Link(list(addresses), self.home.address, peers, patience)

    def deadline(self, seconds: float | None = None) -> Deadline:
        return Deadline(self.timeout if seconds is None else seconds, self.peers.clock)

    def has_died(self, task: str, attempt: int) -> bool:
        """Whether a process is known to be dead. Its successor knows that without any news."""
        state = self.peers[task]
        latest = max(state.attempt, self.attempt if task == self.task else 0)
        return latest > attempt or (state.attempt == attempt and not state.alive)

    def call(self, link: Link, work: Callable[[Line], T], deadline: Deadline) -> T:
        self.check(link)
        job = self.lines.start(work)
        try:
            return self._result(link, job, deadline)
        except BaseException:
            job.abandoned = True
            deadline.stragglers.append(job)
            raise

    def call_each(
        self, calls: Sequence[tuple[Link, Callable[[Line], T]]], deadline: Deadline
    ) -> list[T]:
        """Makes the calls in parallel."""
        for link, _ in calls:
            self.check(link)
        jobs: list[Job[T]] = []
        try:
            jobs.extend(self.lines.start(work) for _, work in calls)
            pairs = zip(calls, jobs, strict=True)
            return [self._result(link, job, deadline) for (link, _), job in pairs]
        except BaseException:
            for job in jobs:
                job.abandoned = True
            deadline.stragglers += jobs
            raise

    def check(self, link: Link) -> None:
        for each in self.links if link is self.span else (link,):
            each.check()

    def clean_up(
        self, failed: Deadline, work: Callable[[Deadline], object], cause: BaseException
    ) -> None:
        """Undoes what an operation left on the servers when `cause` ended it.

        The work comes after the operation's last step, and waits for a frozen server to thaw.
        """

        def persist(line: Line) -> None:
            for job in failed.stragglers:
                while not job.wait(GLANCE):
                    if line.job.abandoned:
                        return
            while not line.job.abandoned:
                deadline = self.deadline()
                try:
                    work(deadline)
                    return
                except PeerLost:
                    if deadline.left > 0:
                        return

        with suppress(TFClusterError):
            job = self.lines.start(persist)
            if not isinstance(cause, PeerLost):
                job.wait(_PARTING)

    def close(self) -> None:
        if self.lines.closed or self.lines.forked:
            return
        # Lets the ring that follows the release of a lock go out.
        self.lines.drain(GLANCE)
        self.lines.abandon()
        # A helper that returns from TensorFlow while the interpreter exits can abort the process.
        self.lines.close([partial(_close, link) for link in {*self.links, self.span}], _PARTING)

    def _result(self, link: Link, job: Job[T], deadline: Deadline) -> T:
        if not job.wait(GLANCE):
            with Waiting("server", waited=GLANCE) as waiting:
                waiting.on(link.tasks)
                self._await(link, job, deadline)
        try:
            return job.result()
        except StepFailed:
            if len(link.tasks) > 1:
                self._ping_all()
            raise
        except PeerLost:
            # The launcher's account says how the server died, so it is the better one.
            self.check(link)
            raise

    def _await(self, link: Link, job: Job[Any], deadline: Deadline) -> None:
        answer = self.deadline(max(deadline.left, GRACE - GLANCE))
        doubt = self.deadline(_INTRODUCTION)
        while not job.wait(answer.nap(GLANCE)):
            self.check(link)
            if self.lines.closed:
                raise Abandoned
            if answer.left <= 0:
                # On a busy host, preparing a step for its first use can take all of the grace.
                if (grace := GRACE - GLANCE - (time.monotonic() - link.excused)) <= 0:
                    job.abandoned = True
                    raise self._silent(link, deadline)
                answer = self.deadline(min(grace, GLANCE))
            if len(link.tasks) > 1 and not link.connected and doubt.left <= 0:
                if self._first_silent() is None and not job.wait(GRACE) and not link.connected:
                    raise self._apart(deadline)
                doubt = self.deadline(_INTRODUCTION)

    def _ping_all(self) -> None:
        self.call_each([(link, link.ping) for link in self.links], self.deadline(0))

    def _first_silent(self) -> Link | None:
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

    def _silent(self, link: Link, deadline: Deadline) -> PeerLost:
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


def _close(link: Link, line: Line) -> None:
    link.close()
