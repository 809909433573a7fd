"""The half of a call that runs in the user's thread: pickling, waiting and giving up."""

import contextlib
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import Any

from tfcluster.client.calls.dispatcher import CallDispatcher, PendingCall
from tfcluster.client.run_thread import RunThread
from tfcluster.clock import Clock
from tfcluster.errors import ClusterTimeout, TaskFailed, TFClusterError
from tfcluster.launcher.output.stacks import format_stacks
from tfcluster.launcher.policy.diagnosis import is_consequence_traceback
from tfcluster.names import list_tasks
from tfcluster.protocol.messages import DumpStacks
from tfcluster.protocol.payloads.pickling import name_of, pack_call
from tfcluster.system.wake_up import WakeUp

_CAUSE_TIMEOUT = 0.5  # how long to wait for the root cause after a secondary failure
_INTERRUPT_TIMEOUT = 5.0

Invocation = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class Caller:
    def __init__(self, run_thread: RunThread, dispatcher: CallDispatcher) -> None:
        self._run_thread, self._dispatcher = run_thread, dispatcher
        self._abandoned: dict[PendingCall, float] = {}
        """The calls that are being interrupted, and since when."""

    def submit(self, tasks: list[str], invocation: Invocation) -> list[futures.Future[Any]]:
        calls = self._prepare(tasks, invocation, None)
        self._run_thread.post(partial(self._dispatcher.add, calls))
        return [call.future for call in calls]

    def run(self, tasks: list[str], invocation: Invocation, timeout: float | None) -> list[Any]:
        __tracebackhide__ = True
        if self._dispatcher.in_callback:
            raise RuntimeError("A future's callback holds up all results, so use submit in it.")
        clock = self._run_thread.run.clock
        deadline = None if timeout is None else clock() + timeout
        calls = self._prepare(tasks, invocation, timeout)
        outcomes: deque[BaseException | None] = deque()
        wake_up = WakeUp()

        def end(error: BaseException | None) -> None:
            outcomes.append(error)
            wake_up.wake()

        for call in calls:
            call.on_cluster_failure = end
            call.future.add_done_callback(lambda future: end(future.exception()))
        try:
            self._run_thread.post(partial(self._dispatcher.add, calls))
            _await_all(outcomes, wake_up, len(calls), clock, deadline)
            if late := [call.task for call in calls if not call.future.done()]:
                what = f"{calls[0].function} was not done after {timeout:g} s"
                raise self.timeout_error(f"{what} on {list_tasks(late)}.", late)
        except BaseException:
            self._abandon([call for call in calls if not call.future.done()])
            raise
        finally:
            self._run_thread.run.console.flush(0.1)  # what the function printed comes first
        return [call.future.result() for call in calls]

    def timeout_error(self, headline: str, tasks: list[str]) -> ClusterTimeout:
        stacks = {}
        with contextlib.suppress(TFClusterError):
            stacks = self._run_thread.ask(DumpStacks(tasks))
        return ClusterTimeout(f"{headline}\n{format_stacks(stacks)}".rstrip())

    def _prepare(
        self, tasks: list[str], invocation: Invocation, timeout: float | None
    ) -> list[PendingCall]:
        if not callable(invocation[0]):
            raise TypeError(f"The first argument must be a function, not {invocation[0]!r}.")
        pieces, name = pack_call(*invocation), name_of(invocation[0])
        if self._abandoned:
            self._await_abandoned(tasks, timeout)
        path = [
            entry if entry[:1] == "/" else os.path.abspath(entry) for entry in map(str, sys.path)
        ]
        if self._run_thread.run.spec.backend != "local":  # another host has its own Python
            own = (sys.prefix + os.sep, sys.base_prefix + os.sep)
            workdir = self._run_thread.run.spec.workdir
            path = [p for p in path if not p.startswith(own) or p == str(workdir)]
        calls = [PendingCall(task, name, path, pieces) for task in tasks]
        for call in calls:
            call.future.set_running_or_notify_cancel()
        return calls

    def _abandon(self, calls: list[PendingCall]) -> None:
        self._abandoned.update(dict.fromkeys(calls, time.monotonic()))
        with contextlib.suppress(TFClusterError):
            self._run_thread.post(partial(self._dispatcher.abandon, calls))

    def _await_abandoned(self, tasks: list[str], timeout: float | None) -> None:
        """Waits on all tasks, not only `tasks`: an old call could meet a new one at a barrier."""
        now = time.monotonic()
        grace = _INTERRUPT_TIMEOUT if timeout is None else min(timeout, _INTERRUPT_TIMEOUT)
        stuck = []
        for call, since in self._abandoned.copy().items():
            deadline = (now if call.task in tasks else since) + grace
            if futures.wait([call.future], max(0, deadline - time.monotonic())).done:
                self._abandoned.pop(call, None)
            elif call.task in tasks:
                stuck.append(call.task)
        if stuck and not self._run_thread.ended:
            raise self.timeout_error(
                f"{list_tasks(stuck)} is still in an earlier call, which could not be interrupted. "
                f"Use cluster[{stuck[0]!r}].restart(), or resume() if it is paused.",
                stuck,
            )


def _await_all(
    outcomes: deque[BaseException | None],
    wake_up: WakeUp,
    count: int,
    clock: Clock,
    deadline: float | None,
) -> None:
    """Returns once `count` calls have ended, or at the deadline. Raises the first failure.

    A secondary failure, such as a broken barrier, is raised only if its cause does not follow.
    """
    __tracebackhide__ = True
    secondary: BaseException | None = None
    while count:
        if not outcomes:
            if deadline is not None and clock() >= deadline:
                break
            wake_up.sleep(None if deadline is None else clock.until(deadline))
            continue
        error = outcomes.popleft()
        count -= 1
        if error and not (isinstance(error, TaskFailed) and is_consequence_traceback(str(error))):
            raise error
        if error and not secondary:
            secondary, deadline = error, clock() + _CAUSE_TIMEOUT
    if secondary:
        raise secondary
