"""A pod's line to the launcher. It has a thread, since a call on a frozen server can hang."""

import itertools
import socket
import threading
import time
from dataclasses import replace

from tfcluster.kubernetes.runtime.board import Board, Pace
from tfcluster.kubernetes.runtime.orders import Order, Report
from tfcluster.system.addresses import join_address

_RETRY = 0.25
_STEPS_A_SECOND = 500  # for all pods together


class Messenger:
    def __init__(self, host: str, port: int, seat: int, seats: int, heartbeat: float) -> None:
        self.order = Order()
        self.delivered: Report | None = None
        self.heard: float | None = None
        """When the launcher last answered."""
        self.problem = "TensorFlow is still being imported"
        self.broken = False
        """No more attempts are made."""
        self._place, self._seat, self._heartbeat = (host, port), seat, heartbeat
        self._pace = Pace(heartbeat, brisk=max(0.1, seats / _STEPS_A_SECOND))
        self._report: Report | None = None
        self._news = threading.Event()

    def send(self, report: Report) -> None:
        if report != self._report:
            first, self._report = self._report is None, report
            self._pace.hurry()
            self._news.set()
            if first:
                threading.Thread(target=self._run, name="tfcluster-messenger", daemon=True).start()

    def _run(self) -> None:
        try:
            import tensorflow as tf

            board = None
            for beat in itertools.count():
                self._news.clear()
                report = self._report or Report()
                try:
                    board = board or Board(self._find(), self._heartbeat / 2)
                    order = board.report(self._seat, replace(report, beat=beat)) or Order()
                except (OSError, tf.errors.OpError) as error:
                    self.problem = " ".join(str(getattr(error, "message", error)).split())[:200]
                    time.sleep(_RETRY)
                    continue
                if order != self.order:
                    self._pace.hurry()
                self.order, self.delivered, self.heard = order, report, time.monotonic()
                self.problem = "no answer"
                self._news.wait(self._pace.pause)
        except Exception as error:
            self.problem, self.broken = f"{type(error).__name__}: {error}", True

    def _find(self) -> str:
        """The numeric address, since gRPC takes its time to look a missing name up again."""
        with socket.create_connection(self._place, self._heartbeat / 2) as connection:
            host, port = connection.getpeername()[:2]
        return join_address(host, port)
