"""The launcher's view of one task's pods. It turns their reports into an agent's messages."""

import signal
from dataclasses import replace
from typing import Any

from tfcluster.kubernetes.runtime.orders import Order, Report
from tfcluster.protocol.messages import Cleared, Exited, Message, Ready, Started


class Seat:
    """Gives `Exited` and `Cleared` once each for every start, whatever becomes of the pods."""

    def __init__(self, task: str, heartbeat: float, secret: str = "") -> None:
        self.task = task
        self.order = Order(secret=secret)
        self.output = ""
        self.heard = 0.0
        """When the pod's last new report was read."""
        self._heartbeat = heartbeat
        self._report = Report()
        self._awaited: list[type[Message]] = []

    @property
    def has_pod(self) -> bool:
        return bool(self.order.pod)

    def start(self, attempt: int) -> None:
        self._change(attempt=attempt, signal="")
        self._awaited, self.output = [Started, Exited, Cleared], ""

    def signal(self, name: str) -> None:
        self._change(signal=name)

    def dismiss(self, code: int, reason: str) -> None:
        if self.order.exit is None:
            self._change(exit=code, reason=reason)

    def read(self, report: Report | None, now: float) -> list[Message]:
        events: list[Message] = []
        if report and report != self._report and report.pod not in self.order.retired:
            if self.has_pod and report.pod != self.order.pod:
                events += self._lose("Kubernetes has replaced it")
            self._change(pod=report.pod)
            self._report, self.heard = report, now
            if report.attempt == self.order.attempt:
                events += self._progress(report)
            if report.leaving and report.cleared:
                self._retire()
        elif self.has_pod and now - self.heard > self._heartbeat:
            events += self._lose(f"it has not answered for {self._heartbeat:g} s")
        if self.order.signal and not self.has_pod:  # it was waiting for one
            events += self._close(-signal.SIGTERM)
        return events

    def _progress(self, report: Report) -> list[Message]:
        events: list[Message] = []
        if self._take(Started):
            events += [Started(self.task, 0), Ready(self.task)]
        if report.code is not None and self._take(Exited):
            self.output = report.output
            events.append(Exited(self.task, report.code))
        if report.cleared:
            events += self._close(0)
        return events

    def _lose(self, how: str) -> list[Message]:
        if Exited in self._awaited:
            self.output = (
                f"tfcluster: The pod of {self.task} is lost: {how}. It was killed, evicted or cut "
                "off. See `kubectl describe pods`. One that stays Terminating on a dead node is "
                "replaced only after `kubectl delete pod --force`.\n"
            )
        self._retire()
        return self._close(-signal.SIGKILL)

    def _retire(self) -> None:
        self._change(pod="", retired=[*self.order.retired, self.order.pod][-8:])

    def _close(self, code: int) -> list[Message]:
        events: list[Message] = [Exited(self.task, code)] if self._take(Exited) else []
        events += [Cleared(self.task)] if self._take(Cleared) else []
        self._awaited = []
        self._change(attempt=-1)  # or the next pod would run it again
        return events

    def _take(self, kind: type[Message]) -> bool:
        if due := kind in self._awaited:
            self._awaited.remove(kind)
        return due

    def _change(self, **changes: Any) -> None:
        self.order = replace(self.order, **changes)
