"""A task's handle on a lock."""

from types import TracebackType
from typing import TYPE_CHECKING

from tfcluster.sync.operations.scopes import Scope, ScopedContext

if TYPE_CHECKING:
    from tfcluster.sync.locks.claims import Locks


class Lock(ScopedContext[None]):
    """Use it in a `with` statement, as often as you like and from any thread.

    It is not re-entrant. Entering raises ClusterTimeout, which names the holder, at the timeout.
    """

    def __init__(self, locks: "Locks", name: str, timeout: float) -> None:
        super().__init__()
        self.name = name
        self._locks = locks
        self._timeout = timeout

    def __repr__(self) -> str:
        return f'<Lock "{self.name}">'

    def _enter(self, scope: Scope) -> None:
        self._locks.acquire(self.name, self._timeout, scope)

    def _leave(
        self,
        kind: type[BaseException] | None,
        raised: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._locks.release(self.name, kind, raised, traceback)
