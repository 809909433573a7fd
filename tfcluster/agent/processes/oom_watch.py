"""Tells a task that the kernel killed for lack of memory from one that got any other SIGKILL.

The kernel counts its kills, but names the victims only in a log that few may read. So the count is
watched, and when it rises, the victims are the processes that are dying of SIGKILL at that moment.
"""

from collections.abc import Callable

from tfcluster.protocol.messages import OomEvidence
from tfcluster.system import oom
from tfcluster.system.event_loop import EventLoop, Timer

_PERIOD = 0.25


class OomWatch:
    def __init__(self, loop: EventLoop, suspects: Callable[[], set[int]]) -> None:
        """`suspects` gives the processes to watch, without those that we have killed ourselves."""
        self._loop, self._suspects = loop, suspects
        self._counter = oom.nearest_counter()
        self._count = 0
        self._victims: set[int] = set()
        self._at_start: dict[str, tuple[int, int | None]] = {}
        self._timer: Timer | None = None

    def begin(self, task: str) -> None:
        self.poll()
        self._at_start[task] = self._count, oom.count_kills(oom.HOST_COUNTER)
        self._keep_polling()

    def poll(self) -> None:
        before, self._count = self._count, oom.count_kills(self._counter) or 0
        if self._count > before:
            dying = set(filter(oom.may_have_got_sigkill, self._suspects() - self._victims))
            if len(dying) <= self._count - before:  # else we cannot tell which were victims
                self._victims |= dying

    def end(self, task: str, pid: int | None) -> OomEvidence:
        """`pid` is given if SIGKILL ended it. Call `poll` first, while it is still a suspect."""
        nearby, on_host = self._at_start.pop(task)
        killed = pid in self._victims
        self._victims &= self._suspects()
        if killed:
            return "victim"
        if self._count > nearby:
            return "nearby"
        # The host's count, since a task may have moved to a control group of its own.
        unchanged = on_host is not None and on_host == oom.count_kills(oom.HOST_COUNTER)
        return "none" if unchanged else ""

    def _keep_polling(self) -> None:
        def again() -> None:
            self._timer = None
            self.poll()
            self._keep_polling()

        if self._at_start and not self._timer:
            self._timer = self._loop.later(_PERIOD, again)
