"""One run of a spec: connects the supervisor to an agent, the logs and the console."""

import itertools
import time
from collections.abc import Callable

from tfcluster.backends.local import AgentPool
from tfcluster.errors import ClusterTimeout, LaunchError, SpecError, TaskFailed, TFClusterError
from tfcluster.launcher import events as e
from tfcluster.launcher import orders
from tfcluster.launcher.console import Console
from tfcluster.launcher.folder import RunFolder
from tfcluster.launcher.lines import PATIENCE
from tfcluster.launcher.logs import Logs
from tfcluster.launcher.records import Outcome
from tfcluster.launcher.report import describe_outcome
from tfcluster.launcher.supervisor import Supervisor
from tfcluster.protocol import messages as m
from tfcluster.protocol.channel import Channel
from tfcluster.protocol.loop import Loop, Timer
from tfcluster.spec import Spec, place_tasks
from tfcluster.system.limits import allow_open_files

_RELEASE_PATIENCE = 5.0
_SHORTEST_AGENT_PATIENCE = 20.0  # a tiny `start` timeout should name tasks, and not the agent

Answers = dict[str, str]


class Run:
    """Everything here belongs to the thread in `execute`. Other threads go through `loop.post`."""

    def __init__(
        self,
        spec: Spec,
        console: Console,
        folder: RunFolder | None,
        agents: AgentPool,
        until_closed: bool = False,
    ) -> None:
        self.spec, self.console, self.folder = spec, console, folder
        self.placement = place_tasks(spec)
        self.loop = Loop()
        self.logs = Logs(self.warn)
        self.layout = m.Layout({}, {}, 0)
        self.observers: list[Callable[[e.Event | e.Conclude], None]] = []
        """Called with each event once the supervisor has had it."""
        self.on_result: Callable[[m.Part | m.Result], None] = lambda _: None
        self.supervisor = Supervisor(spec, self.logs.path, self.logs.tail, until_closed)
        self._agents = agents
        self._requests: dict[int, Callable[[Answers], None]] = {}
        self._request_numbers = itertools.count(1)
        self._warned: set[str] = set()
        self._alarm: Timer | None = None
        self._line_timer: Timer | None = None
        self._refusal: TFClusterError | None = None
        self._finished = self._released = False

    def execute(self) -> Outcome:
        """Returns when nothing of the run is left. Raises if it could not begin."""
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
        if self.folder and self.logs.folder:
            try:
                self.folder.write_summary(outcome, self.supervisor.roster, time.monotonic() - began)
            except OSError as error:
                self.warn(f"summary.json could not be written: {error.strerror}.")
        return outcome

    def dispatch(self, event: e.Event) -> None:
        if self._finished:
            return
        before = self.supervisor.deadline
        for decision in self.supervisor.handle(event, time.monotonic()):
            self._carry_out(decision)
        if (deadline := self.supervisor.deadline) != before or isinstance(event, e.Tick):
            if self._alarm:
                self._alarm.cancel()
            if deadline is not None:
                seconds = deadline - time.monotonic()
                self._alarm = self.loop.later(seconds, lambda: self.dispatch(e.Tick()))
        self._notify(event)

    def send(self, message: m.Message) -> None:
        if not self._finished:
            self._agent.send(message)

    def ask(
        self, question: m.Signal | m.DumpStacks | m.ListStrays, then: Callable[[Answers], None]
    ) -> None:
        question.request = next(self._request_numbers)
        self._requests[question.request] = then
        self.send(question)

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
            return TaskFailed(
                text, task=outcome.cause, exit_code=roster[outcome.cause].now.exit_code
            )
        if outcome.status == "succeeded":
            text = "The cluster has been closed. Launch a new one."
        return LaunchError(text)

    def _converse(self) -> None:
        allow_open_files(256 + len(self.spec.tasks))  # for the logs; if not, the agent will say so
        agent = self._agents.take()
        try:
            fd = agent.socket.fileno()
            self._agent = Channel(self.loop, fd, fd, self._on_message, self._on_agent_gone)
            for order in orders.opening(self.spec):
                self.send(order)
            patience = max(self.spec.timeouts.start, _SHORTEST_AGENT_PATIENCE)
            silence = f"The agent for this host did not answer in {patience:g} s. Check its load."
            self._opening = self.loop.later(patience, lambda: self.dispatch(e.AgentLost(silence)))
            self.loop.run()
            self._agent.detach()
        finally:
            cleared = all(task.now.cleared for task in self.supervisor.roster)
            self._agents.give_back(
                agent, reusable=self._released and cleared and not self._requests
            )

    def _on_message(self, message: m.Message) -> None:
        match message:
            case m.Result() | m.Part():
                self.on_result(message)
            case m.Output():
                self.logs.append(message.task, message.data)
                self.console.show(message.task, message.data)
                self._watch_lines()
            case m.Reply():
                self._requests.pop(message.request)(message.answers)
            case m.Notice():
                self.warn(message.text)
            case m.Opened() if not self._finished:
                self._begin(message.addresses)
            case m.Refused():
                self._refuse((SpecError if message.bad_spec else LaunchError)(message.reason))
            case m.Released():
                self._released = True
                self.loop.stop()
            case m.Exited() | m.Cleared() | m.Raised():
                self.console.show_unfinished(message.task)
                self.dispatch(message)
            case _:
                self.dispatch(message)

    def _begin(self, addresses: dict[str, str]) -> None:
        self._opening.cancel()
        if self.folder:
            try:
                self.folder.create()
            except SpecError as error:
                self._refuse(error)
                return
            self.logs.folder = self.folder.logs
        self.layout = orders.layout(self.spec, addresses)
        self.send(self.layout)
        self.dispatch(e.Begin())

    def _refuse(self, error: TFClusterError) -> None:
        self._refusal = error
        self._finish()

    def _carry_out(self, decision: e.Decision) -> None:
        match decision:
            case e.StartTask():
                self.logs.begin(decision.task, decision.attempt)
                self.send(orders.start(self.spec, self.layout, decision.task, decision.attempt))
            case e.Inspect():
                question = m.DumpStacks(decision.tasks, decision.idle_only)
                self.ask(question, lambda got: self.dispatch(e.Inspected(decision.number, got)))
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
        self.send(m.Release())
        self._finished = True
        self.loop.later(_RELEASE_PATIENCE, self.loop.stop)

    def _on_agent_gone(self) -> None:
        self.dispatch(
            e.AgentLost(
                "The agent that ran this host's tasks was killed or crashed, and they ended with "
                "it. If nobody killed it, the system probably ran out of memory: see `dmesg`."
            )
        )
        self.loop.stop()

    def _watch_lines(self) -> None:
        def look() -> None:
            self._line_timer = None
            self.console.show_overdue()
            self._watch_lines()

        if self.console.holds_lines and not self._line_timer:
            self._line_timer = self.loop.later(PATIENCE / 4, look)
