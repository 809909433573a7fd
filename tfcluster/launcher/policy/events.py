"""The supervisor's events and decisions, besides the messages from and to an agent."""

from dataclasses import dataclass, field

from tfcluster.launcher.policy.records import Outcome
from tfcluster.launcher.policy.stalls import Waits
from tfcluster.protocol.messages import Message


@dataclass
class Begin:
    """The ports are held."""


@dataclass
class Tick:
    """The supervisor's deadline has come."""


@dataclass
class Close:
    """The owner of the cluster is done with it."""

    at_once: bool = False


@dataclass
class Kill:
    """A fault on purpose, which does not end the run."""

    task: str
    restart: bool = False


@dataclass
class CallRaised:
    task: str
    reason: str
    has_next_call: bool


@dataclass
class CallSent:
    task: str


@dataclass
class Inspected:
    number: int
    stacks: dict[str, str]
    waits: Waits = field(default_factory=dict)


@dataclass
class AgentLost:
    reason: str
    tasks: list[str]


Event = Message | Begin | Tick | Close | Kill | CallRaised | CallSent | Inspected | AgentLost


@dataclass
class StartTask:
    task: str
    attempt: int


@dataclass
class Inspect:
    """Asks for `Inspected`."""

    number: int
    tasks: list[str]
    idle_only: bool = False
    with_waits: bool = False


@dataclass
class Say:
    text: str


@dataclass
class Conclude:
    """The outcome is known. The tasks may still be stopping."""

    outcome: Outcome


@dataclass
class Finish:
    """No task is left."""


Decision = Message | StartTask | Inspect | Say | Conclude | Finish
