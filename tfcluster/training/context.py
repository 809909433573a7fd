"""What training with shared weights needs of the task that it runs in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tfcluster.names import INTERNAL
from tfcluster.peers import Peers
from tfcluster.sync.operations.call_threads import key_of

if TYPE_CHECKING:
    from tfcluster.collectives.group import Group
    from tfcluster.sync.barrier import Barrier
    from tfcluster.sync.variable import Variable


@dataclass(frozen=True)
class TrainingContext:
    task: str
    name: str
    """Of the model."""
    members: list[str]
    peers: Peers
    timeout: float
    variable: "Callable[..., Variable]"
    has_variable: Callable[[str], bool]
    barrier: "Callable[[str, list[str]], Barrier]"
    group: "Callable[[list[str], str], Group]"
    reruns_script: bool = False
    """Whether this is a restarted command, which makes all its calls again."""

    @property
    def is_member(self) -> bool:
        return self.task in self.members

    def internal(self, key: str) -> str:
        """The name for a variable of these members and this model, which no checkpoint holds."""
        return f"{INTERNAL}{self.name}/{key_of(*self.members):x}/{key}"

    def mismatch(self, other: str, problem: Any) -> ValueError:
        return ValueError(
            f'The model "{self.name}" on {self.task} differs from {other}: {problem}. '
            "Make them agree, or give each model its own name."
        )
