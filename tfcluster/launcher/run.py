"""One run of a spec: connects the supervisor to the agents, the logs and the console."""

import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial

from tfcluster.backends.choice import agents_for
from tfcluster.backends.local import AgentPool
from tfcluster.clock import Clock
from tfcluster.errors import ClusterTimeout, LaunchError, SpecError, TaskFailed, TFClusterError
from tfcluster.launcher.hosts import spec_messages
from tfcluster.launcher.hosts.barriers import CrossHostBarriers
from tfcluster.launcher.hosts.fleet import Answers, Fleet, Question
from tfcluster.launcher.hosts.inspector import inspect
from tfcluster.launcher.hosts.setup import HostSetup
from tfcluster.launcher.hosts.teardown import HostTeardown
from tfcluster.launcher.output.console import Console
from tfcluster.launcher.output.folder import RunFolder
from tfcluster.launcher.output.lines import TIMEOUT
from tfcluster.launcher.output.logs import Logs
from tfcluster.launcher.output.report import describe_outcome
from tfcluster.launcher.policy import events as e
from tfcluster.launcher.policy.records import Outcome
from tfcluster.launcher.policy.supervisor import Supervisor
from tfcluster.peers import PeerState
from tfcluster.protocol import messages as m
from tfcluster.spec import Spec
from tfcluster.system.addresses import all_on_loopback
from tfcluster.system.event_loop import EventLoop, Timer
from tfcluster.system.limits import allow_open_files

_OPEN_PORTS = (
    "This cluster's TensorFlow ports have no authentication: whoever can reach its hosts can run "
    "code as you. Keep them on a network that you trust (see docs/security.md)."
)


class Run:
    """Everything here belongs to the thread in `execute`. Other threads go through `loop.post`."""

    def __init__(
        self,
        spec: Spec,
        console: Console,
        folder: RunFolder | None,
        agents: AgentPool,
        until_closed: bool = False,
        has_visitors: bool = False,
    ) -> None:
        """`has_visitors` says that processes other than the tasks will use the servers."""
        self.spec, self.console, self.folder = spec, console, folder
        self.name = spec.name
        """What the command line knows it by, which differs if another run has that name."""
        self.clock = Clock()
        self.cleanup = ExitStack()
        """Closed last, once the summary is written."""
        self._agents = agents_for(spec, agents)
        self.loop = EventLoop()
        placement = spec_messages.with_own_tasks(spec, self._agents.placement)
        remote = self._agents.is_remote
        ears = self._on_message, self._on_lost
        self.fleet = Fleet(self.loop, placement, self._agents.silence, remote, *ears)
        self.logs = Logs(self.warn)
        self.layout = m.ClusterLayout({}, {}, 0)
        self.observers: list[Callable[[e.Event | e.Conclude], None]] = []
        """Called with each event once the supervisor has had it."""
        self.news_readers: list[Callable[[m.PeerUpdate | m.HoldTimeouts], None]] = []
        self.on_result: Callable[[m.PayloadPart | m.CallResult], None] = lambda _: None
        self.supervisor = Supervisor(spec, self.logs.path, self.logs.tail, until_closed)
        if remote:
            self.supervisor.roster.place(placement)
        self.has_visitors = has_visitors or until_closed or not spec.wait_for
        self.barriers = CrossHostBarriers(self.loop, self.fleet.send_to, "")
        self._closing: HostTeardown | None = None
        self._in_copies = spec.backend == "ssh" and spec.ssh.copy and not spec.ssh.workdir
        self._warned: set[str] = set()
        self._holders: set[str] = set()
        self._backlog: deque[e.Event] = deque()
        self._alarm: Timer | None = None
        self._line_timer: Timer | None = None
        self._refusal: TFClusterError | None = None
        self._finished = False

    def execute(self) -> Outcome:
        """Returns when nothing of the run is left. Raises if it could not begin."""
        with self.cleanup:
            return self._execute()

    def _execute(self) -> Outcome:
        began = time.monotonic()
        for notice in self.spec.notices:
            self.console.say(notice)
        try:
            self._converse()
        finally:
            self._finished = True
            self.loop.close()
            self.logs.close()
        if self._refusal:
            raise self._refusal
        outcome = self.supervisor.outcome
        assert outcome is not None
        if not outcome.exit_code and self._closing and self._closing.losses:
            outcome = self.supervisor.outcome = Outcome("failed", 1, None, self._closing.losses[0])
        if self.folder and self.logs.folder:
            try:
                self.folder.write_summary(outcome, self.supervisor.roster, time.monotonic() - began)
            except OSError as error:
                self.warn(f"summary.json could not be written: {error.strerror}.")
        return outcome

    def dispatch(self, event: e.Event) -> None:
        if self._finished:
            if isinstance(event, m.Interrupted) and event.number == signal.SIGINT:
                self.loop.stop()  # rather than wait for files
            return
        if _is_from_user(event):
            self._handle(event)
            if self.supervisor.outcome:
                self._on_schedulers_word(len(self._backlog), None)
        elif self._backlog:
            self._backlog.append(event)
        elif _is_trouble(event) and not self.supervisor.outcome:
            self._backlog.append(event)
            self._ask_scheduler()
        else:
            self._handle(event)

    def _ask_scheduler(self) -> None:
        """Its signals would pass for failures, so events wait in their order until it answers."""
        self._agents.ask_scheduler(partial(self._on_schedulers_word, len(self._backlog)))

    def _on_schedulers_word(self, asked_about: int, why: str | None) -> None:
        if why and not self.supervisor.outcome:
            self.console.say(why)
            self._handle(m.Interrupted(signal.SIGTERM))
        while self._backlog and not self._finished:
            if asked_about <= 0 and _is_trouble(self._backlog[0]) and not self.supervisor.outcome:
                self._ask_scheduler()  # the answer may be older than this event
                return
            asked_about -= 1
            self._handle(self._backlog.popleft())

    def _handle(self, event: e.Event) -> None:
        if isinstance(event, (m.Interrupted, e.Close)):  # a stop waits for no suspended host
            for host in self._holders & self.fleet.channels.keys():
                self._on_suspension(host, False)
        before = self.supervisor.deadline
        for decision in self.supervisor.handle(event, self.clock()):
            self._carry_out(decision)
        if self.supervisor.deadline != before or isinstance(event, e.Tick):
            self._set_alarm()
        self._notify(event)

    def _set_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        if (deadline := self.supervisor.deadline) is not None:
            seconds = deadline - self.clock()
            if seconds <= 0 or not self.clock.held:
                self._alarm = self.loop.later(seconds, lambda: self.dispatch(e.Tick()))

    def hold(self, held: bool, holder: str = "the debugger") -> None:
        """Stops or restarts the clock of every deadline in the cluster, but for the heartbeat.

        It stands while any holder wants that. A suspended host holds it under its own name.
        """
        (self._holders.add if held else self._holders.discard)(holder)
        held = bool(self._holders)
        if held != self.clock.held:
            self.clock.hold(held)
            self.barriers.rounds.hold(held)
            self.send(m.HoldTimeouts(held))
            self._set_alarm()

    def send(self, message: m.Message) -> None:
        if not self._finished:
            self.fleet.send(message)
            if isinstance(message, m.PeerUpdate):
                self.barriers.rounds.on_news(message)
            if isinstance(message, (m.PeerUpdate, m.HoldTimeouts)):
                for reader in self.news_readers:
                    reader(message)

    def announce_end(self, process: str) -> None:
        """Of one that is no task, so that its lock or half-made update does not hold up others."""
        gone = PeerState(alive=False, gone=True, departures=1, reason="disconnected")
        self.send(m.PeerUpdate(process, asdict(gone)))

    def ask(self, question: Question, then: Callable[[Answers], None]) -> None:
        if not self._finished:
            self.fleet.ask(question, then)

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.console.say(f"Warning: {text}")

    def error_for(self, outcome: Outcome) -> TFClusterError:
        """What a caller in Python is told of a run that has ended."""
        roster = self.supervisor.roster
        text = describe_outcome(outcome, roster, self.logs)
        if outcome.status == "timed_out":
            return ClusterTimeout(text)
        if outcome.status == "failed" and outcome.cause:
            failed = roster[outcome.stall.waiter if outcome.stall else outcome.cause]
            return TaskFailed(text, task=outcome.cause, exit_code=failed.now.exit_code)
        if outcome.status == "succeeded":
            text = "The cluster has been closed. Launch a new one."
        return LaunchError(text)

    def _converse(self) -> None:
        # For the logs and the hosts. If that is too many, an agent or the back end will say so.
        allow_open_files(256 + len(self.spec.tasks) + 2 * len({*self.fleet.placement.values()}))
        ends = self._begin, self._refuse
        self._opening = HostSetup(
            self.spec, self.loop, self._agents, self.fleet, *ends, self.has_visitors
        )
        try:
            self._agents.start(self.loop, self._opening.on_up, self._opening.on_failure, self.warn)
            self.loop.run()
        finally:
            for host in list(self.fleet.channels):
                self.fleet.disconnect(host)
            if self._closing:
                self._closing.close()
            self._agents.close(
                reusable=bool(self._closing and self._closing.complete)
                and all(task.now.cleared for task in self.supervisor.roster)
                and not self.fleet.has_open_questions
            )

    def _on_message(self, host: str, message: m.Message) -> None:
        match message:
            case m.CallResult() | m.PayloadPart():
                self.on_result(message)
            case m.EnterBarrier() | m.BarrierMembers() | m.LeaveBarrier():
                self.barriers.on_message(host, message)
            case m.Output():
                self.logs.append(message.task, message.data)
                self.console.show(message.task, message.data)
                self._watch_lines()
            case m.Interrupted() if self._agents.is_remote:
                self.dispatch(m.Interrupted(message.number, host))
            case m.ChildEnded():
                self.announce_end(message.child)
            case m.HoldTimeouts():
                self._on_suspension(host, message.held)
            case m.Notice():
                self.warn(message.text)
            case m.Opened() | m.Refused() | m.Dialed():
                self._opening.on_message(host, message)
            case m.Released() | m.File() | m.Copied() if self._closing:
                self._closing.on_message(host, message)
            case m.Exited() | m.Cleared() | m.Raised() | m.DebuggerStopped() | m.DebuggerOutput():
                self.console.show_unfinished(message.task)
                self.dispatch(message)
            case _:
                self.dispatch(message)

    def _begin(self, addresses: dict[str, str]) -> None:
        if self.folder:
            try:
                self.folder.create()
            except SpecError as error:
                self._refuse(error)
                return
            self.logs.folder = self.folder.logs
        self.layout = spec_messages.layout(self.spec, addresses, str(self.logs.folder or ""))
        self.barriers = CrossHostBarriers(self.loop, self.fleet.send_to, self.layout.logs)
        if not all_on_loopback(self.layout.addresses):
            self.warn(_OPEN_PORTS)
        if self._in_copies and not self.folder:
            self.warn("Files that the tasks write will not come back. Give `run_dir` to get them.")
        self.send(self.layout)
        self.dispatch(e.Begin())

    def _refuse(self, error: TFClusterError) -> None:
        self._refusal = error
        self._finish()

    def _carry_out(self, decision: e.Decision) -> None:
        match decision:
            case e.StartTask():
                self.logs.begin(decision.task, decision.attempt)
                self.send(
                    spec_messages.start(self.spec, self.layout, decision.task, decision.attempt)
                )
            case e.Inspect():
                inspect(decision, self.ask, self.barriers.rounds.waits, self.dispatch)
            case e.Say():
                self.console.say(decision.text)
            case e.Conclude():
                self._notify(decision)
            case e.Finish():
                self._finish()
            case _:
                self.send(decision)

    def _notify(self, event: e.Event | e.Conclude) -> None:
        for observer in self.observers:
            observer(event)

    def _finish(self) -> None:
        self._finished = self._opening.over = True
        files = self.folder.files if self._in_copies and self.folder and self.logs.folder else None
        self._closing = HostTeardown(self.loop, self.fleet, files, self.console.say)

    def _on_suspension(self, host: str, suspended: bool) -> None:
        self.fleet.set_suspended(host, suspended)
        self.hold(suspended, host)

    def _on_lost(self, host: str, silent: bool) -> None:
        self.hold(False, host)
        if silent:
            self._agents.drop(host)
        if self._closing:
            self._closing.on_lost(host)
            return
        reason = self._agents.explain_silence() if silent else self._agents.explain_loss(host)
        if self._opening.over:
            tasks = [task for task, own in self.fleet.placement.items() if own == host]
            self.dispatch(e.AgentLost(reason, tasks))
        else:
            self._opening.on_failure(host, reason)

    def _watch_lines(self) -> None:
        def look() -> None:
            self._line_timer = None
            self.console.show_overdue()
            self._watch_lines()

        if self.console.holds_lines and not self._line_timer:
            self._line_timer = self.loop.later(TIMEOUT / 4, look)


def _is_from_user(event: e.Event) -> bool:
    if isinstance(event, m.Interrupted):
        return event.number == signal.SIGINT and not event.host
    return isinstance(event, (e.Close, e.Kill, e.CallRaised, e.CallSent))


def _is_trouble(event: e.Event) -> bool:
    if isinstance(event, m.Exited):
        return event.code != 0
    return isinstance(event, (m.Raised, m.Interrupted, e.AgentLost))
