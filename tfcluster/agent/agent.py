"""Carries out the launcher's orders on this host, and passes on what the tasks say."""

import contextlib
import signal
import time
from functools import partial

import psutil

from tfcluster.agent.barriers import Barriers
from tfcluster.agent.environment import task_environment, usable_cores
from tfcluster.agent.guard import Guard
from tfcluster.agent.malloc import malloc_variables
from tfcluster.agent.output import OutputPipes
from tfcluster.agent.ports import Ports
from tfcluster.agent.stacks import Stacks
from tfcluster.agent.switchboard import Line, Switchboard
from tfcluster.agent.tasks import Tasks
from tfcluster.errors import LaunchError, SpecError, TFClusterError
from tfcluster.names import KEEPER_TASK, STATE_TASK
from tfcluster.protocol import messages as m
from tfcluster.protocol.channel import Channel
from tfcluster.protocol.loop import Loop
from tfcluster.system.limits import allow_open_files
from tfcluster.system.linux import open_process
from tfcluster.system.processes import describe, is_alive
from tfcluster.system.programs import check_program

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_DESCRIPTORS_PER_TASK = 8


class Agent:
    """Serves one cluster at a time, from `Open` to `Release`."""

    def __init__(self, token: str, from_launcher: int, to_launcher: int) -> None:
        self._loop = loop = Loop()
        self._launcher = Channel(loop, from_launcher, to_launcher, self._on_order, loop.stop)
        self._ports = Ports()
        self._output = OutputPipes(loop, self._launcher)
        self._tasks = Tasks(loop, self._on_task_event)
        self._guard = Guard(loop, self._tasks, lambda text: self._launcher.send(m.Notice(text)))
        self._stacks = Stacks(loop, self._tasks)
        self._barriers = Barriers(loop)
        self._board = Switchboard(loop, token, self._on_task_message, self._barriers.on_hangup)
        self._plans: dict[str, m.Plan] = {}
        self._open = m.Open("", {})
        self._layout = m.Layout({}, {}, 0)
        self._news: dict[str, m.News] = {}
        self._open_calls: dict[str, int] = {}  # of each resident task that is ready

    def serve(self, warden_gone: int, owner: int | None) -> None:
        """Returns when the launcher or the warden is gone."""
        loop = self._loop
        signal.set_wakeup_fd(loop.wake_fd, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: loop.post(self._tasks.reap))
        for number in STOP_SIGNALS:
            tell = partial(self._launcher.send, m.Interrupted(number))
            signal.signal(number, lambda *_, tell=tell: loop.post(tell))
        loop.on_readable(warden_gone, loop.stop)
        if owner is not None:
            # If the launcher has forked, its children keep our stdin open after it dies.
            try:
                loop.on_readable(open_process(owner), loop.stop)
            except OSError:
                with contextlib.suppress(psutil.NoSuchProcess):
                    self._poll_owner(psutil.Process(owner))
        try:
            loop.run()
        finally:
            self._board.close()

    def _poll_owner(self, owner: psutil.Process) -> None:
        if is_alive(owner):
            self._loop.later(0.5, partial(self._poll_owner, owner))
        else:
            self._loop.stop()

    def _on_order(self, order: m.Message) -> None:
        match order:
            case m.Call() | m.Part() | m.Cancel():
                self._board.send(order.task, order)
                self._guard.expect(order.task)
                self._count_call(order.task, isinstance(order, m.Call))
            case m.Plan():
                self._plans[order.task] = order
            case m.Open():
                self._open = order
                self._launcher.send(self._prepare())
            case m.Layout():
                self._layout = order
            case m.Start():
                self._start(order)
            case m.Signal():
                self._signal(order)
            case m.News():
                self._news[order.task] = order
                self._board.broadcast(order)
                self._barriers.on_news(order)
            case m.DumpStacks():
                self._stacks.dump(order.tasks, order.idle_only, partial(self._reply, order.request))
            case m.ListStrays():
                residents = {task for task, plan in self._plans.items() if plan.program is None}
                strays = self._tasks.strays(residents).items()
                found = {f"{task or 'a task'} left {p.pid}": describe(p) for p, task in strays}
                self._reply(order.request, found)
            case m.Release():
                self._tasks.kill_everything()
                self._release(time.monotonic() + 2)

    def _on_task_message(self, line: Line, message: m.Message) -> None:
        match message:
            case m.Arrive():
                self._barriers.on_arrival(line, message)
            case m.Result() | m.Raised():
                self._output.drain(message.task)
                self._count_call(message.task, -isinstance(message, m.Result))
                self._launcher.send(message)
            case m.Hello(role="probe"):
                self._stacks.add_probe(message.pid, self._board.take_over(line))
            case m.Hello(role="resident" | "member"):
                for news in self._news.values():
                    line.channel.send(news)
                line.channel.send(self._layout)
            case m.Ready():
                self._open_calls[message.task] = 0
                self._launcher.send(message)
            case m.Part() | m.Notice() | m.NeedState():
                self._launcher.send(message)

    def _on_task_event(self, event: m.Message) -> None:
        match event:
            case m.Started() if event.task in self._plans and not self._plans[event.task].server:
                self._guard.watch(event.task, self._ports.of[event.task])
            case m.Exited():
                self._board.hear_out(event.task)
                self._open_calls.pop(event.task, None)
                self._output.drain(event.task)
            case m.Cleared():
                self._output.drain(event.task)
                self._guard.forget(event.task)
                self._board.hang_up(event.task)
        self._launcher.send(event)

    def _count_call(self, task: str, change: int) -> None:
        if task in self._open_calls:
            self._open_calls[task] += change

    def _prepare(self) -> m.Message:
        needed = 64 + _DESCRIPTORS_PER_TASK * len(self._plans)
        try:
            if not allow_open_files(needed):
                raise LaunchError(
                    f"This cluster needs {needed} open files, which is over the limit. "
                    "Raise `ulimit -n`, or use fewer tasks."
                )
            for task, plan in self._plans.items():
                if plan.program is not None:
                    env = {**self._open.environ, **plan.env}
                    check_program(task, plan.program, self._open.workdir, env)
            self._open.environ.update(malloc_variables(self._open.malloc, self._open.environ))
            self._ports.hold({task: plan.port for task, plan in self._plans.items()})
        except TFClusterError as error:
            return m.Refused(str(error), bad_spec=isinstance(error, SpecError))
        return m.Opened({task: f"127.0.0.1:{port}" for task, port in self._ports.of.items()})

    def _start(self, start: m.Start) -> None:
        plan = self._plans[start.task]
        env = task_environment(
            plan,
            self._open.environ,
            share=max(1, usable_cores() // len(self._plans.keys() - {STATE_TASK, KEEPER_TASK})),
            tf_config=start.tf_config,
            attempt=start.attempt,
            agent=self._board.name,
        )
        self._tasks.start(start, env, self._open.workdir, plan.server, self._output.open(plan.task))

    def _signal(self, order: m.Signal) -> None:
        number = signal.Signals[order.name]
        idle = []
        if number == signal.SIGTERM:
            # Asked, so that it can close its files, and since TERM would not end it if
            # MultiWorkerMirroredStrategy has caught that for good.
            asked = [task for task in order.tasks if self._board.send(task, m.Quit())]
            idle = [task for task in asked if self._open_calls.get(task) == 0]
        targets = self._tasks.signal(order.tasks, number, spare=idle)
        if order.request:
            pausing = targets if number == signal.SIGSTOP else []
            self._reply_when_paused(order.request, pausing, time.monotonic() + 2)

    def _reply_when_paused(self, request: int, rest: list[psutil.Process], deadline: float) -> None:
        with contextlib.suppress(psutil.Error):
            rest = [process for process in rest if process.status() != psutil.STATUS_STOPPED]
        if rest and time.monotonic() < deadline:
            self._loop.later(0.002, partial(self._reply_when_paused, request, rest, deadline))
        else:
            self._reply(request, {})

    def _reply(self, request: int, answers: dict[str, str]) -> None:
        self._launcher.send(m.Reply(request, answers))

    def _release(self, deadline: float) -> None:
        if self._tasks.running and time.monotonic() < deadline:
            # Their exits are on the way, and must not reach the next cluster.
            self._loop.later(0.005, partial(self._release, deadline))
            return
        self._tasks.kill_everything()
        self._output.close_all()
        self._ports.release()
        self._barriers.reset()
        self._plans.clear()
        self._news.clear()
        self._launcher.send(m.Released())
        if self._tasks.running:
            self._loop.stop()  # a fork server is stuck, so this agent is of no further use
