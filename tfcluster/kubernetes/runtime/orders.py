"""What a pod and the launcher tell each other.

Each side posts its whole state again and again, so a post that is lost or repeated does no harm.
"""

from dataclasses import dataclass, field

import tfcluster

EVICTED = 143
REPLACEABLE = (137, EVICTED, 255)
"""The exit codes of a pod that was killed, told to go, or found gone by containerd after its node
rebooted. Kubernetes replaces no other."""


@dataclass(frozen=True)
class Report:
    pod: str = ""
    """Differs for each pod that ever runs the task."""
    version: str = tfcluster.__version__
    beat: int = 0
    attempt: int = -1
    """The last one that this pod has started. The next three are of that attempt."""
    code: int | None = None
    """As subprocess gives it: -n for signal n."""
    cleared: bool = True
    """No process of the task is left."""
    output: str = ""
    """The last of it, once the task has ended."""
    leaving: bool = False
    """The pod starts nothing more, and exits once the task is cleared."""


@dataclass(frozen=True)
class Order:
    pod: str = ""
    """The pod that this is for."""
    retired: list[str] = field(default_factory=list)
    """The task's earlier pods. One that still runs must go."""
    attempt: int = -1
    signal: str = ""
    exit: int | None = None
    reason: str = ""
    secret: str = ""
    """The same for all pods of a run. The members of a group prove it to each other."""
