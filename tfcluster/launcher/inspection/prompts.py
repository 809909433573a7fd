"""Gives each task that has stopped in the debugger a viewer to show its prompt on.

A viewer is the launcher's own terminal, a tmux window or a `tfcluster debug`. It shows one prompt
at a time. While any task is stopped, the cluster's timeouts are held.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from tfcluster.launcher.inspection.terminal import Terminal, owns_keyboard
from tfcluster.launcher.policy import events as e
from tfcluster.launcher.run import Run
from tfcluster.protocol import messages as m
from tfcluster.system.event_loop import Timer

# A step that takes longer may be waiting for a task that is queued for the terminal.
_STEP_TIMEOUT = 2.0
_WINDOW_TIMEOUT = 20.0
_VIEWER_TIMEOUT = 30.0  # a forgotten breakpoint() must not hang a run that nobody watches


@dataclass(eq=False)
class Viewer:
    """A terminal that takes the prompts of one task, or of any."""

    show: Callable[[m.Message], None]
    task: str | None = None
    stop: str | None = None
    """The id of the stop that it shows."""
    kept_for: str | None = None
    """A task that is taking a step, and so is about to stop again."""
    timer: Timer | None = None
    closes_on_resume: bool = False
    """It gets no further stop once the task goes on, since its closing would resume that one."""


@dataclass(eq=False)
class _Stop:
    """One stop of a task in the debugger."""

    task: str
    reason: str
    unshown: list[m.Message] = field(default_factory=list)
    """Its output, kept until it gets a viewer."""
    viewer: Viewer | None = None
    timer: Timer | None = None


class Prompts:
    def __init__(self, run: Run, timeout: float = _VIEWER_TIMEOUT, any_input: bool = False) -> None:
        """Without a terminal, a task waits for `tfcluster debug` for `timeout` seconds.

        With `any_input`, commands are read from stdin even if that is a pipe or a file.
        """
        self._run, self._timeout, self._any_input = run, timeout, any_input
        self._stops: dict[str, _Stop] = {}
        self._connected: list[Viewer] = []
        self._own = Viewer(Terminal(run.loop, run.console.write, self._on_own_typing).show)
        self._given_up = False
        self._expected: set[str | None] = set()
        run.observers.append(self._on_event)

    @property
    def tasks(self) -> set[str]:
        return {stop.task for stop in self._stops.values()}

    def expect_viewers(self, tasks: list[str]) -> None:
        """The prompts of these tasks wait for terminals that are about to connect."""

        def give_up() -> None:
            self._expected.clear()
            self._assign_viewers()

        self._expected.update(tasks)
        self._run.loop.later(_WINDOW_TIMEOUT, give_up)

    def add_viewer(self, viewer: Viewer, break_in: bool) -> None:
        def check(problems: dict[str, str]) -> None:
            for task, problem in problems.items():
                viewer.show(m.Refused(f"{task} cannot be debugged {problem}.", bad_spec=False))

        task = viewer.task or ""
        stops = [stop for stop in self._stops.values() if stop.task == task]
        if break_in and stops and all(stop.viewer for stop in stops):
            check({task: "(it is at a prompt on another terminal)"})
            return
        viewer.closes_on_resume = break_in
        self._connected.insert(0, viewer)
        self._expected.discard(task)
        self._assign_viewers()
        if break_in and not stops:
            self._run.ask(m.AttachDebugger([task]), check)

    def remove_viewer(self, viewer: Viewer) -> None:
        if viewer in self._connected:
            self._connected.remove(viewer)
        if viewer.stop:
            self._resume(viewer.stop)
        self._assign_viewers()

    def on_typed(self, viewer: Viewer, typed: m.DebuggerInput) -> None:
        if typed.stop == viewer.stop:
            self._run.send(m.DebuggerInput(self._stops[typed.stop].task, typed.stop, typed.data))

    def _on_own_typing(self, typed: m.DebuggerInput) -> None:
        self.on_typed(self._own, typed)

    def _on_event(self, event: e.Event | e.Conclude) -> None:
        match event:
            case m.DebuggerStopped():
                self._stops[event.stop] = _Stop(event.task, event.reason, [event])
            case m.DebuggerOutput() if stop := self._stops.get(event.stop):
                if stop.viewer:
                    stop.viewer.show(event)
                else:
                    stop.unshown.append(event)
                return
            case m.DebuggerResumed() if event.stop in self._stops:
                self._forget(event)
            case m.Exited():
                for viewer in [viewer for viewer in self._connected if viewer.task == event.task]:
                    viewer.show(event)
            case e.AgentLost():
                for name in [n for n, stop in self._stops.items() if stop.task in event.tasks]:
                    self._resume(name)
            case _ if not self._stops:
                return
        supervisor = self._run.supervisor
        for name, stop in list(self._stops.items()):
            # Once the run has failed, another exception is a consequence or the same bug again.
            stale = supervisor.outcome and stop.reason == "exception" and not stop.viewer
            if stale or supervisor.stopping:
                self._resume(name)
        self._assign_viewers()

    def _assign_viewers(self) -> None:
        for name, stop in list(self._stops.items()):
            if stop.viewer or stop.task in self._expected:
                continue
            viewers = [viewer for viewer in self._connected if viewer.task == stop.task]
            if not viewers and stop.reason != "attached" and self._has_terminal():
                viewers = [self._own]
            free = (v for v in viewers if not v.stop and v.kept_for in (None, stop.task))
            if viewer := next(free, None):
                self._assign(name, stop, viewer)
            elif not viewers and (stop.reason == "attached" or self._given_up):
                self._resume(name)
            elif not viewers and not stop.timer:
                self._wait_for_viewer(name, stop)
        busy = self._own.stop and self._stops[self._own.stop].task
        self._run.console.focus(busy or self._own.kept_for)
        self._run.hold(bool(self._stops))

    def _has_terminal(self) -> bool:
        return self._run.console.is_visible and (self._any_input or owns_keyboard())

    def _assign(self, name: str, stop: _Stop, viewer: Viewer) -> None:
        for timer in filter(None, (stop.timer, viewer.timer)):
            timer.cancel()
        stop.viewer, viewer.stop, viewer.kept_for = viewer, name, None
        if viewer is self._own:
            self._run.console.focus(stop.task)
        for message in stop.unshown:
            viewer.show(message)

    def _wait_for_viewer(self, name: str, stop: _Stop) -> None:
        def give_up() -> None:
            self._given_up = True
            self._run.console.say(f"Nobody came, so {stop.task} goes on. No other task will wait.")
            self._resume(name)
            self._assign_viewers()

        self._run.console.say(
            f"{stop.task} has stopped in the debugger, and there is no terminal here. Within "
            f"{self._timeout:g} s, run: tfcluster debug {self._run.name} {stop.task}"
        )
        stop.timer = self._run.loop.later(self._timeout, give_up)

    def _resume(self, name: str) -> None:
        """The end of its input lets a task go on."""
        task = self._stops[name].task
        self._run.send(m.DebuggerInput(task, name, b""))
        self._forget(m.DebuggerResumed(task, name, "free"))

    def _forget(self, resumed: m.DebuggerResumed) -> None:
        stop = self._stops.pop(resumed.stop)
        if stop.timer:
            stop.timer.cancel()
        if viewer := stop.viewer:
            viewer.stop = None
            viewer.show(resumed)
            if resumed.how == "free" and viewer.closes_on_resume and viewer in self._connected:
                self._connected.remove(viewer)
            if resumed.how == "step" or stop.reason == "exception":  # its failure is on the way
                viewer.kept_for = stop.task
                viewer.timer = self._run.loop.later(_STEP_TIMEOUT, partial(self._free, viewer))

    def _free(self, viewer: Viewer) -> None:
        viewer.kept_for = None
        self._assign_viewers()
