"""Sends a function to tasks and waits for them, in the caller's thread."""

import contextlib
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import Any

from tfcluster.client.calls.dispatcher import Calls, PendingCall
from tfcluster.client.run_thread import Background
from tfcluster.clock import Clock
from tfcluster.errors import ClusterTimeout, TaskFailed, TFClusterError
from tfcluster.launcher.output.stacks import format_stacks
from tfcluster.launcher.policy.diagnosis import is_consequence_traceback
from tfcluster.names import list_tasks
from tfcluster.protocol.messages import DumpStacks
from tfcluster.protocol.payloads.pickling import name_of, pack_call
from tfcluster.system.wake_up import WakeUp

_CAUSE_TIMEOUT = 0.5  # for the real cause to show, when the first failure only noticed it
_INTERRUPT_TIMEOUT = 5.0

Invocation = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class Caller:
    def __init__(self, background: Background, calls: Calls) -> None:
        self._background, self._calls = background, calls
        self._abandoned: dict[PendingCall, float] = {}

    def submit(self, tasks: list[str], job: Invocation) -> list[futures.Future[Any]]:
        calls = self._prepare(tasks, job, None)
        self._background.post(partial(self._calls.add, calls))
        return [call.future for call in calls]

    def run(self, tasks: list[str], job: Invocation, timeout: float | None) -> list[Any]:
        __tracebackhide__ = True
        if self._calls.in_callback:
            raise RuntimeError("A future's callback holds up all results, so use submit in it.")
        clock = self._background.run.clock
        deadline = None if timeout is None else clock() + timeout
        calls = self._prepare(tasks, job, timeout)
        endings: deque[BaseException | None] = deque()
        wake_up = WakeUp()

        def end(error: BaseException | None) -> None:
            endings.append(error)
            wake_up.wake()

        for call in calls:
            call.on_cluster_failure = end
            call.future.add_done_callback(lambda future: end(future.exception()))
        try:
            self._background.post(partial(self._calls.add, calls))
            _await_all(endings, wake_up, len(calls), clock, deadline)
            if late := [call.task for call in calls if not call.future.done()]:
                what = f"{calls[0].function} was not done after {timeout:g} s"
                raise self.timeout_error(f"{what} on {list_tasks(late)}.", late)
        except BaseException:
            self._abandon([call for call in calls if not call.future.done()])
            raise
        finally:
            self._background.run.console.flush(0.1)  # what the function printed comes first
        return [call.future.result() for call in calls]

    def timeout_error(self, headline: str, tasks: list[str]) -> ClusterTimeout:
        stacks = {}
        with contextlib.suppress(TFClusterError):
            stacks = self._background.ask(DumpStacks(tasks))
        return ClusterTimeout(f"{headline}\n{format_stacks(stacks)}".rstrip())

    def _prepare(
        self, tasks: list[str], job: Invocation, timeout: float | None
    ) -> list[PendingCall]:
        if not callable(job[0]):
            raise TypeError(f"The first argument must be a function, not {job[0]!r}.")
        pieces, name = pack_call(*job), name_of(job[0])
        if self._abandoned:
            self._await_abandoned(tasks, timeout)
        path = [
            entry if entry[:1] == "/" else os.path.abspath(entry) for entry in map(str, sys.path)
        ]
        if self._background.run.spec.backend != "local":  # another host has its own Python
            own = (sys.prefix + os.sep, sys.base_prefix + os.sep)
            inside = self._background.run.spec.workdir
            path = [p for p in path if not p.startswith(own) or p == str(inside)]
        calls = [PendingCall(task, name, path, pieces) for task in tasks]
        for call in calls:
            call.future.set_running_or_notify_cancel()
        return calls

    def _abandon(self, calls: list[PendingCall]) -> None:
        self._abandoned.update(dict.fromkeys(calls, time.monotonic()))
        with contextlib.suppress(TFClusterError):
            self._background.post(partial(self._calls.abandon, calls))

    def _await_abandoned(self, tasks: list[str], timeout: float | None) -> None:
        """On every task, since a call of before could meet a new one at a barrier."""
        now = time.monotonic()
        grace = _INTERRUPT_TIMEOUT if timeout is None else min(timeout, _INTERRUPT_TIMEOUT)
        stuck = []
        for call, since in self._abandoned.copy().items():
            deadline = (now if call.task in tasks else since) + grace
            if futures.wait([call.future], max(0, deadline - time.monotonic())).done:
                self._abandoned.pop(call, None)
            elif call.task in tasks:
                stuck.append(call.task)
        if stuck and not self._background.ended:
            raise self.timeout_error(
                f"{list_tasks(stuck)} is still in an earlier call, which could not be interrupted. "
                f"Use cluster[{stuck[0]!r}].restart(), or resume() if it is paused.",
                stuck,
            )


def _await_all(
    endings: deque[BaseException | None],
    wake_up: WakeUp,
    count: int,
    clock: Clock,
    deadline: float | None,
) -> None:
    """Raises the first failure that is no mere consequence. Returns at the deadline."""
    __tracebackhide__ = True
    noticed: BaseException | None = None
    while count:
        if not endings:
            if deadline is not None and clock() >= deadline:
                break
            wake_up.sleep(None if deadline is None else clock.until(deadline))
            continue
        error = endings.popleft()
        count -= 1
        if error and not (isinstance(error, TaskFailed) and is_consequence_traceback(str(error))):
            raise error
        if error and not noticed:
            noticed, deadline = error, clock() + _CAUSE_TIMEOUT
    if noticed:
        raise noticed
