"""Gives each task that has stopped in the debugger a place to show its prompt, one at a time.

While any task is stopped, the cluster's timeouts are held.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from tfcluster.launcher.inspection.terminal import Terminal, owns_keyboard
from tfcluster.launcher.policy import events as e
from tfcluster.launcher.run import Run
from tfcluster.protocol import messages as m
from tfcluster.system.event_loop import Timer

# A step that takes longer may be waiting for a task that is next in line for the terminal.
_STEP_TIMEOUT = 2.0
_WINDOW_TIMEOUT = 20.0
_VISIT_TIMEOUT = 30.0  # a forgotten breakpoint() must not hang a run that nobody watches


@dataclass(eq=False)
class Viewer:
    """A terminal that takes the prompts of one task, or of any."""

    show: Callable[[m.Message], None]
    task: str | None = None
    stop: str | None = None
    kept_for: str | None = None
    timer: Timer | None = None
    leaves: bool = False
    """It closes once the task goes on, and so would dismiss a breakpoint that it got then."""


@dataclass(eq=False)
class _Stop:
    task: str
    reason: str
    said: list[m.Message] = field(default_factory=list)
    """Until it gets a seat."""
    seat: Viewer | None = None
    timer: Timer | None = None


class Prompts:
    def __init__(self, run: Run, timeout: float = _VISIT_TIMEOUT, any_input: bool = False) -> None:
        """Without a terminal, a task waits for `tfcluster debug` for `timeout` seconds.

        With `any_input`, commands are read from stdin even if that is a pipe or a file.
        """
        self._run, self._timeout, self._any_input = run, timeout, any_input
        self._stops: dict[str, _Stop] = {}
        self._visitors: list[Viewer] = []
        self._own = Viewer(Terminal(run.loop, run.console.write, self._on_own_typing).show)
        self._given_up = False
        self._expected: set[str | None] = set()
        run.observers.append(self._on_event)

    @property
    def tasks(self) -> set[str]:
        return {stop.task for stop in self._stops.values()}

    def expect_seats(self, tasks: list[str]) -> None:
        """The prompts of these tasks wait for terminals that are about to connect."""

        def give_up() -> None:
            self._expected.clear()
            self._arrange()

        self._expected.update(tasks)
        self._run.loop.later(_WINDOW_TIMEOUT, give_up)

    def add_seat(self, seat: Viewer, break_in: bool) -> None:
        def check(problems: dict[str, str]) -> None:
            for task, problem in problems.items():
                seat.show(m.Refused(f"{task} cannot be debugged {problem}.", bad_spec=False))

        task = seat.task or ""
        stops = [stop for stop in self._stops.values() if stop.task == task]
        if break_in and stops and all(stop.seat for stop in stops):
            check({task: "(it is at a prompt on another terminal)"})
            return
        seat.leaves = break_in
        self._visitors.insert(0, seat)
        self._expected.discard(task)
        self._arrange()
        if break_in and not stops:
            self._run.ask(m.AttachDebugger([task]), check)

    def remove_seat(self, seat: Viewer) -> None:
        if seat in self._visitors:
            self._visitors.remove(seat)
        if seat.stop:
            self._dismiss(seat.stop)
        self._arrange()

    def on_typed(self, seat: Viewer, typed: m.DebuggerInput) -> None:
        if typed.stop == seat.stop:
            self._run.send(m.DebuggerInput(self._stops[typed.stop].task, typed.stop, typed.data))

    def _on_own_typing(self, typed: m.DebuggerInput) -> None:
        self.on_typed(self._own, typed)

    def _on_event(self, event: e.Event | e.Conclude) -> None:
        match event:
            case m.DebuggerStopped():
                self._stops[event.stop] = _Stop(event.task, event.reason, [event])
            case m.DebuggerOutput() if stop := self._stops.get(event.stop):
                if stop.seat:
                    stop.seat.show(event)
                else:
                    stop.said.append(event)
                return
            case m.DebuggerResumed() if event.stop in self._stops:
                self._forget(event)
            case m.Exited():
                for seat in [seat for seat in self._visitors if seat.task == event.task]:
                    seat.show(event)
            case e.AgentLost():
                for name in [n for n, stop in self._stops.items() if stop.task in event.tasks]:
                    self._dismiss(name)
            case _ if not self._stops:
                return
        supervisor = self._run.supervisor
        for name, stop in list(self._stops.items()):
            # Once the run has failed, another exception is a consequence or the same bug again.
            stale = supervisor.outcome and stop.reason == "exception" and not stop.seat
            if stale or supervisor.stopping:
                self._dismiss(name)
        self._arrange()

    def _arrange(self) -> None:
        for name, stop in list(self._stops.items()):
            if stop.seat or stop.task in self._expected:
                continue
            seats = [seat for seat in self._visitors if seat.task == stop.task]
            if not seats and stop.reason != "attached" and self._has_terminal():
                seats = [self._own]
            free = (s for s in seats if not s.stop and s.kept_for in (None, stop.task))
            if seat := next(free, None):
                self._seat(name, stop, seat)
            elif not seats and (stop.reason == "attached" or self._given_up):
                self._dismiss(name)
            elif not seats and not stop.timer:
                self._invite(name, stop)
        busy = self._own.stop and self._stops[self._own.stop].task
        self._run.console.focus(busy or self._own.kept_for)
        self._run.hold(bool(self._stops))

    def _has_terminal(self) -> bool:
        return self._run.console.is_visible and (self._any_input or owns_keyboard())

    def _seat(self, name: str, stop: _Stop, seat: Viewer) -> None:
        for timer in filter(None, (stop.timer, seat.timer)):
            timer.cancel()
        stop.seat, seat.stop, seat.kept_for = seat, name, None
        if seat is self._own:
            self._run.console.focus(stop.task)
        for message in stop.said:
            seat.show(message)

    def _invite(self, name: str, stop: _Stop) -> None:
        def give_up() -> None:
            self._given_up = True
            self._run.console.say(f"Nobody came, so {stop.task} goes on. No other task will wait.")
            self._dismiss(name)
            self._arrange()

        self._run.console.say(
            f"{stop.task} has stopped in the debugger, and there is no terminal here. Within "
            f"{self._timeout:g} s, run: tfcluster debug {self._run.name} {stop.task}"
        )
        stop.timer = self._run.loop.later(self._timeout, give_up)

    def _dismiss(self, name: str) -> None:
        """The end of its input lets a task go on."""
        task = self._stops[name].task
        self._run.send(m.DebuggerInput(task, name, b""))
        self._forget(m.DebuggerResumed(task, name, "free"))

    def _forget(self, resumed: m.DebuggerResumed) -> None:
        stop = self._stops.pop(resumed.stop)
        if stop.timer:
            stop.timer.cancel()
        if seat := stop.seat:
            seat.stop = None
            seat.show(resumed)
            if resumed.how == "free" and seat.leaves and seat in self._visitors:
                self._visitors.remove(seat)
            if resumed.how == "step" or stop.reason == "exception":  # its failure is on the way
                seat.kept_for = stop.task
                seat.timer = self._run.loop.later(_STEP_TIMEOUT, partial(self._free, seat))

    def _free(self, seat: Viewer) -> None:
        seat.kept_for = None
        self._arrange()
