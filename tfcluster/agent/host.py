"""Prepares this host for its part of a cluster: workdir, programs, GPUs, ports and address."""

import os
from collections.abc import Callable

from tfcluster.agent.environment.malloc import malloc_variables
from tfcluster.agent.environment.variables import task_environment, usable_cores
from tfcluster.agent.environment.workdir import Workdir
from tfcluster.agent.gpus.assignment import with_gpus
from tfcluster.agent.network.address import own_address
from tfcluster.agent.network.ports import ReservedPorts
from tfcluster.agent.network.reachability import MAX_CONCURRENT_DIALS, Dialer, Listeners
from tfcluster.errors import LaunchError, SpecError, TFClusterError
from tfcluster.names import CHECKPOINTER_TASK, STATE_TASK
from tfcluster.protocol import messages as m
from tfcluster.spec import tf_config
from tfcluster.system.event_loop import EventLoop
from tfcluster.system.limits import allow_open_files
from tfcluster.system.linux import network_identity
from tfcluster.system.programs import check_program

_DESCRIPTORS_PER_TASK = 8
_DESCRIPTORS_PER_PORT = 2


class Host:
    def __init__(self, loop: EventLoop, token: str) -> None:
        self._loop, self._token = loop, token
        self._open = m.Open(os.sep, {})
        self._inherited: dict[str, str] = {}
        self._listeners = Listeners(loop)
        self.plans: dict[str, m.TaskPlan] = {}
        self.ports = ReservedPorts()
        self.workdir = Workdir(token, self._open)

    def on_order(
        self,
        order: m.TaskPlan | m.Open | m.File | m.Copied | m.Dial,
        answer: Callable[[m.Message], None],
    ) -> None:
        match order:
            case m.TaskPlan():
                self.plans[order.task] = order
            case m.Open():
                self._open, self.workdir = order, Workdir(self._token, order)
                if not order.copy:
                    answer(self._prepare(""))
            case m.File():
                self.workdir.receiver.take(order)
            case m.Copied():
                answer(self._prepare(order.problem))
            case m.Dial():
                Dialer(self._loop, order, lambda failures: answer(m.Dialed(failures)))

    def environment(self, start: m.Start, cluster: m.Addresses, agent: str) -> dict[str, str]:
        given, user_tasks = start.tf_config, self.plans.keys() - {STATE_TASK, CHECKPOINTER_TASK}
        return task_environment(
            self.plans[start.task],
            self._inherited,
            cores=max(1, usable_cores() // len(user_tasks)),
            tf_config=tf_config(start.task, cluster) if given is None else given,
            attempt=start.attempt,
            agent=agent,
        )

    def stop_listening(self) -> None:
        self._listeners.close()

    def release(self) -> None:
        self._listeners.close()
        self.workdir.receiver.close()
        self.ports.release()
        self.plans.clear()

    def _prepare(self, copy_problem: str) -> m.Message:
        order = self._open
        self._inherited = dict(os.environ if order.environ is None else order.environ)
        dials = MAX_CONCURRENT_DIALS if order.password else 0
        needed = 64 + _DESCRIPTORS_PER_TASK * len(self.plans) + dials
        needed += _DESCRIPTORS_PER_PORT * sum(plan.group_port != 0 for plan in self.plans.values())
        try:
            self.workdir.check(copy_problem)
            if not allow_open_files(needed):
                raise LaunchError(
                    f"This cluster needs {needed} open files, which is over the limit. "
                    "Raise `ulimit -n`, or use fewer tasks."
                )
            for task, plan in self.plans.items():
                if plan.program is not None:
                    env = {**self._inherited, **plan.env}
                    check_program(task, plan.program, self.workdir.path, env)
            self._inherited.update(malloc_variables(order.malloc, self._inherited))
            self.plans.update(with_gpus(self.plans, self._inherited))
            address = own_address(order.address) if order.password else order.address
            self.ports.reserve(
                {task: plan.port for task, plan in self.plans.items()},
                {
                    task: plan.group_port
                    for task, plan in self.plans.items()
                    if plan.group_port != 0
                },
            )
            if order.password:
                self._listeners.open(self.ports.of, order.password)
        except TFClusterError as error:
            return m.Refused(str(error), bad_spec=isinstance(error, SpecError))
        return m.Opened(self.ports.of, self.ports.for_groups, address, network_identity())
