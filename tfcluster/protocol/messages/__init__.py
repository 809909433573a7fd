"""The messages between launcher, agent, fork server and task.

A field holds what JSON can, except a last one named `data`, which travels as raw bytes.
"""

from dataclasses import dataclass
from typing import Any, Literal

Addresses = dict[str, list[str]]
OomEvidence = Literal["victim", "nearby", "none", ""]
"""Whom the kernel killed for lack of memory while a task ran: the task, some process of its control
group (of its host, if it has none), or nothing on its host. Empty if that is not known."""


@dataclass
class Message:
    pass


# From the launcher to an agent.


@dataclass
class Plan(Message):
    """Describes one task of the cluster that the next `Open` brings up."""

    task: str
    program: str | None
    """The command's first word. None for a resident task."""
    server: bool
    port: int | None
    threads: int | None
    hide_gpus: bool
    env: dict[str, str]
    gpus: float = 0


@dataclass
class Open(Message):
    """Checks the planned tasks and holds their ports. Answered by `Opened` or `Refused`."""

    workdir: str
    """Empty for a temporary copy."""
    environ: dict[str, str] | None
    """What the tasks inherit. None for the agent's own."""
    malloc: str = "system"
    origin: str = ""
    """The workdir on the launcher's machine, if that is another."""
    copy: bool = False
    """Whether the workdir's `File`s follow."""
    address: str = "127.0.0.1"
    """How to choose the address that peers use."""
    password: str = ""
    """If there is one, the ports answer `Dial` with it until the `Layout` comes."""


@dataclass
class Dial(Message):
    """Tries the addresses of some tasks. Answered by `Dialed`."""

    targets: dict[str, str]
    password: str
    patience: float


@dataclass
class Beat(Message):
    """Answered by `Echo`. An agent that then hears nothing for `patience` seconds ends it all."""

    sent: float
    clock_offset: float
    patience: float


@dataclass
class Layout(Message):
    """The whole cluster. Passed on to each task that connects."""

    addresses: Addresses
    state_servers: dict[str, str]
    sync_timeout: float
    shared_memory: bool = True
    resumes: bool = False
    """Whether variables must wait for a checkpoint to be restored."""
    logs: str = ""
    """The launcher's folder for them."""
    clock_offset: float = 0
    """This host's clock minus the launcher's, which the agent fills in."""
    child: str = ""
    """The agent's name for the process that gets this, unless that is the first of its task."""


@dataclass
class Start(Message):
    task: str
    attempt: int
    tf_config: str | None
    """None for the usual one. The agent makes that from the `Layout`, since it lists every task."""
    argv: list[str] | None
    preload: dict[str, Any] | None
    """The parts of a `python ...` command, if it is to be forked."""


@dataclass
class Signal(Message):
    """Signals every process of the tasks. Answered by a `Reply` if `request` is not 0."""

    tasks: list[str]
    name: str
    request: int = 0


@dataclass
class DumpStacks(Message):
    tasks: list[str]
    idle_only: bool = False
    request: int = 0


@dataclass
class Survey(Message):
    """Asks what the tasks use and wait for. With `holdings`, also what each ps holds."""

    tasks: list[str]
    holdings: bool
    request: int = 0


@dataclass
class Break(Message):
    """Stops the tasks in the debugger. The `Reply` has a reason for each that cannot be."""

    tasks: list[str]
    request: int = 0


@dataclass
class Hold(Message):
    """Stops or restarts the clock of every deadline. Passed on to every task."""

    held: bool


@dataclass
class ListStrays(Message):
    """Asks for the processes that tasks started and left running."""

    request: int = 0


@dataclass
class News(Message):
    """A task's new `PeerState`. Passed on to every task."""

    task: str
    state: dict[str, Any]


@dataclass
class Release(Message):
    """Kills all that is left of the cluster and frees its ports. The fork servers stay warm."""

    return_files: bool = False


@dataclass
class Answer(Message):
    """An encoded message for those who came by `Enter`. Without one, they are hung up on."""

    seats: list[int]
    data: bytes


# In both directions.


@dataclass
class File(Message):
    """A folder, a link with its target, or a piece of a file."""

    path: str
    mode: int
    last: bool
    data: bytes


@dataclass
class Copied(Message):
    """Follows the last `File`."""

    problem: str


# From an agent to the launcher.


@dataclass
class Opened(Message):
    ports: dict[str, int]
    address: str
    network: str


@dataclass
class Dialed(Message):
    failures: dict[str, str]


@dataclass
class Echo(Message):
    sent: float
    heard: float


@dataclass
class Group(Message):
    """Numbers the members of a barrier that spans hosts, for later `Enter`s from this host."""

    number: int
    members: list[str]


@dataclass
class Enter(Message):
    """An `Arrive` at such a barrier. `seat` numbers the waiter's connection."""

    task: str
    seat: int
    barrier: str
    group: int
    timeout: float
    remind_after: float
    data: bytes


@dataclass
class Leave(Message):
    task: str
    seat: int


@dataclass
class Refused(Message):
    reason: str
    bad_spec: bool


@dataclass
class Started(Message):
    task: str
    pid: int


@dataclass
class Output(Message):
    task: str
    data: bytes


@dataclass
class Exited(Message):
    """A task's main process ended. `code` is -n for signal n."""

    task: str
    code: int
    peak_memory: int | None = None
    oom: OomEvidence = ""


@dataclass
class OtherPython(Message):
    """The task runs the interpreter `own`, though by `variable` the active one is another."""

    task: str
    own: str
    active: str
    variable: str


@dataclass
class ChildEnded(Message):
    """A further process of a task, which had used shared state, is gone. See `Layout.child`."""

    child: str


@dataclass
class Cleared(Message):
    """No process of the task is left."""

    task: str


@dataclass
class Reply(Message):
    request: int
    answers: dict[str, Any]


@dataclass
class Notice(Message):
    text: str


@dataclass
class Interrupted(Message):
    """A signal asked for the run to stop."""

    number: int
    host: str = ""
    """Whose agent got it, if not the launcher or one on its machine."""


@dataclass
class Released(Message):
    pass


# Between a task and its agent, which passes most of them on.


@dataclass
class Hello(Message):
    """Opens a connection. `role` is "resident", "member", "probe" or "visitor"."""

    task: str
    pid: int
    role: str


@dataclass
class Ready(Message):
    task: str


@dataclass
class Raised(Message):
    """An exception is ending a Python process of the task."""

    task: str
    pid: int
    traceback: str


@dataclass
class NeedState(Message):
    """A task is about to use shared state, so a cluster without a ps needs its spare server."""


@dataclass
class Progress(Message):
    """The task has begun a piece of work that may take this long, and is not to be killed in it."""

    task: str
    seconds: float


@dataclass
class Part(Message):
    """A leading piece of the next `Call` or `Result`, so that a large one blocks nothing else."""

    task: str
    data: bytes


@dataclass
class Call(Message):
    task: str
    call: int
    path: list[str]
    """The caller's module search path."""
    data: bytes


@dataclass
class Result(Message):
    task: str
    call: int
    error: str | None
    """A traceback, or None if `data` is the value."""
    data: bytes


@dataclass
class Cancel(Message):
    task: str
    call: int


@dataclass
class Quit(Message):
    """Asks a resident task to exit once it is idle."""


@dataclass
class Arrive(Message):
    """A task is at a barrier. Answered by any number of `Awaiting`, then `Passed` or `Broken`."""

    task: str
    barrier: str
    members: list[str]
    timeout: float
    remind_after: float
    data: bytes


@dataclass
class Awaiting(Message):
    missing: list[str]


@dataclass
class Passed(Message):
    sizes: list[int]
    data: bytes


@dataclass
class Broken(Message):
    missing: list[str]
    quitter: str | None
    """The waiter whose timeout broke the round. None if the missing tasks have left."""
    states: dict[str, dict[str, Any]]
    """The `PeerState` of each missing task, since news by another connection may lag."""


@dataclass
class Inquire(Message):
    """Answered by `Doing`, from each process that uses tfcluster."""

    holdings: bool


@dataclass
class Doing(Message):
    task: str
    waits: list[str]
    held_bytes: int | None


@dataclass
class Traced(Message):
    """A chunk of a task's timeline."""

    task: str
    data: bytes


# Between a task in the debugger and the terminal that shows its prompt.


@dataclass
class Stopped(Message):
    """`stop` names this one stop. `reason` is "breakpoint", "exception" or "attached"."""

    task: str
    stop: str
    reason: str


@dataclass
class Said(Message):
    task: str
    stop: str
    asks: bool
    data: bytes


@dataclass
class Typed(Message):
    """A line, or nothing for the end of the input."""

    task: str
    stop: str
    data: bytes


@dataclass
class Resumed(Message):
    """`how` is "step", "armed" if it has breakpoints ahead, "free" or "died"."""

    task: str
    stop: str
    how: str


# On a launcher's control socket, where a process that uses the shared state is served as a task is.


@dataclass
class Request(Message):
    """Answered by `Response` or `Refused`."""

    verb: str
    task: str


@dataclass
class Response(Message):
    values: dict[str, Any]


@dataclass
class Ended(Message):
    status: str


# Between an agent and a fork server, which also sends `Ready`, `Started` and `Exited`.


@dataclass
class Fork(Message):
    """Comes after a descriptor for the task's output."""

    task: str
    workdir: str
    env: dict[str, str]
    server: bool
    preload: dict[str, Any] | None
