"""The server for shared state in a cluster without a ps. It runs in the launcher's pod."""

import select

from tfcluster.kubernetes.naming import STATE_PORT
from tfcluster.kubernetes.runtime.orders import Order, Report
from tfcluster.kubernetes.runtime.runner import Runner
from tfcluster.names import STATE_TASK
from tfcluster.spec import Spec
from tfcluster.system.loopback import wildcard_socket


class StateHost:
    """Most runs never use it, so it starts when a task first knocks. That task tries again."""

    def __init__(self, spec: Spec) -> None:
        self._runner = Runner(spec, STATE_TASK, [], pod="launcher")
        self._door = wildcard_socket()
        self._door.bind(("", STATE_PORT))
        self._door.listen()

    @property
    def is_wanted(self) -> bool:
        return self._door.fileno() >= 0 and bool(select.select([self._door], [], [], 0)[0])

    def exchange(self, order: Order) -> Report:
        if order.attempt >= 0:
            self._door.close()
        self._runner.obey(order)
        self._runner.wait(0)
        return self._runner.report
