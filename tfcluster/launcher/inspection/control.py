"""Answers `tfcluster status`, `stacks`, `debug`, `down` and `connect` on a run's control socket."""

import contextlib
import os
import socket
import time
from collections import deque
from dataclasses import asdict
from typing import Any

from tfcluster.errors import SpecError
from tfcluster.launcher.inspection.prompts import Prompts, Viewer
from tfcluster.launcher.inspection.status import state_of_run, status_of_tasks
from tfcluster.launcher.output.stacks import format_stacks
from tfcluster.launcher.policy import events as e
from tfcluster.launcher.run import Run
from tfcluster.names import REMEMBERED_VISITORS, VISITOR, select_tasks
from tfcluster.protocol import directory
from tfcluster.protocol import messages as m
from tfcluster.protocol.wire.acceptor import Acceptor
from tfcluster.protocol.wire.channel import Channel
from tfcluster.protocol.wire.framing import encode
from tfcluster.system.addresses import all_on_loopback

STATUS_FORMAT = 1


class _ClientConnection:
    def __init__(self, sock: socket.socket, channel: Channel) -> None:
        self.socket, self.channel = sock, channel
        self.name = ""
        """What a process that uses the shared state calls itself."""
        self.seat: Viewer | None = None


class ControlServer:
    """A run that cannot have a socket goes on without one."""

    def __init__(self, run: Run, prompts: Prompts, kind: str) -> None:
        """`kind` says what launched it: "run", "up" or "launch"."""
        self._run, self._prompts, self._kind = run, prompts, kind
        self._visits: set[_ClientConnection] = set()
        self._departed: deque[m.PeerUpdate] = deque(maxlen=REMEMBERED_VISITORS)
        self._began, self._launched_at = time.monotonic(), time.time()
        try:
            run.name, self._listener = directory.listen(run.spec.name)
        except OSError as error:
            run.warn(f"`tfcluster status` and the like cannot reach this run: {error.strerror}.")
            return
        Acceptor(run.loop, self._listener, self._admit)
        run.news_readers.append(self._pass_on)
        run.observers.append(self._on_event)
        run.cleanup.callback(self._close)

    def _admit(self, sock: socket.socket) -> None:
        fd = sock.fileno()
        hear, part = lambda message: self._hear(visit, message), lambda: self._part(visit)
        visit: _ClientConnection = _ClientConnection(
            sock, Channel(self._run.loop, fd, fd, hear, part)
        )
        self._visits.add(visit)

    def _hear(self, visit: _ClientConnection, message: m.Message) -> None:
        match message:
            case m.ControlRequest(verb=str(), task=str()):
                try:
                    self._serve(visit, message)
                except SpecError as error:
                    visit.channel.send(m.Refused(str(error), bad_spec=True))
            case m.DebuggerInput(stop=str()) if visit.seat:
                self._prompts.on_typed(visit.seat, message)
            case m.Hello(task=str()) if message.task not in self._run.supervisor.roster:
                visit.name = message.task
                self._introduce(visit)
            case m.NeedState() if self._run.layout.addresses:
                self._run.dispatch(message)
            case m.Notice(text=str()):
                self._run.warn(message.text)
            case _:
                visit.channel.close()

    def _serve(self, visit: _ClientConnection, request: m.ControlRequest) -> None:
        run = self._run

        def answer(**more: Any) -> None:
            visit.channel.send(m.ControlResponse({**self._describe(), **more}))

        running = [task.name for task in run.supervisor.roster if task.now.running]
        jobs = {name: range(job.replicas) for name, job in run.spec.jobs.items()}
        chosen = select_tasks(jobs, request.task) if request.task else run.spec.tasks
        match request.verb:
            case "describe":
                answer(logs={task: run.logs.readable_path(task) for task in chosen})
            case "status":
                prompts = self._prompts.tasks
                survey = m.Survey(running, holdings=run.supervisor.roster.state_in_use)
                run.ask(survey, lambda got: answer(tasks=status_of_tasks(run, got, prompts)))
            case "stacks":
                idle = dict.fromkeys(chosen, "(not running)")
                question = m.DumpStacks([task for task in running if task in idle])
                since = self._launched_at
                run.ask(question, lambda got: answer(stacks=format_stacks(idle | got, since)))
            case "down":
                answer()
                run.console.say("Stopping the tasks, as `tfcluster down` asks.")
                run.dispatch(e.Close())
            case "debug" | "window" if len(chosen) > 1:
                raise SpecError(f"Name one task to debug, such as {chosen[0]}.")
            case "debug" | "window" if not visit.seat:
                visit.seat = Viewer(visit.channel.send, chosen[0])
                answer(logs={chosen[0]: run.logs.readable_path(chosen[0])})
                self._prompts.add_seat(visit.seat, break_in=request.verb == "debug")
            case _:
                raise SpecError("That cluster runs another version of tfcluster. Use that one.")

    def _describe(self) -> dict[str, Any]:
        run = self._run
        return {
            "format": STATUS_FORMAT,
            "name": run.name,
            "state": state_of_run(run),
            "started_by": self._kind,
            "pid": os.getpid(),
            "seconds": round(time.monotonic() - self._began, 1),
            "backend": run.spec.backend,
            "folder": str(run.folder.path) if run.folder and run.logs.folder else None,
            "jobs": run.spec.replicas,
            "cluster": run.layout.addresses,
            "reachable": run.has_visitors
            or run.spec.backend == "local"
            or not all_on_loopback(run.layout.addresses),
            "timeouts": asdict(run.spec.timeouts),
        }

    def _introduce(self, visit: _ClientConnection) -> None:
        if self._run.layout.addresses:
            for task in self._run.supervisor.roster:
                visit.channel.send(m.PeerUpdate(task.name, asdict(task.peer)))
            for message in (*self._departed, m.HoldTimeouts(self._run.clock.held)):
                visit.channel.send(message)
            visit.channel.send(self._run.layout)

    def _on_event(self, event: e.Event | e.Conclude) -> None:
        if isinstance(event, e.Begin):
            for visit in filter(lambda visit: visit.name, self._visits):
                self._introduce(visit)

    def _pass_on(self, news: m.PeerUpdate | m.HoldTimeouts) -> None:
        if isinstance(news, m.PeerUpdate) and news.task.startswith(VISITOR):
            self._departed.append(news)
        for visit in self._visits:
            if visit.name:
                visit.channel.send(news)

    def _part(self, visit: _ClientConnection) -> None:
        self._visits.discard(visit)
        visit.socket.close()
        if visit.seat:
            self._prompts.remove_seat(visit.seat)
        if visit.name:
            self._run.announce_end(visit.name)

    def _close(self) -> None:
        directory.stop_listening(self._run.name, self._listener)
        outcome = self._run.supervisor.outcome
        last = m.RunEnded(outcome.status if outcome else "failed")
        for visit in self._visits:
            with contextlib.suppress(OSError), visit.socket:
                if not visit.channel.backlog:
                    visit.socket.send(b"".join(encode(last)))
                visit.socket.shutdown(socket.SHUT_RDWR)  # a fork of ours may hold a copy
