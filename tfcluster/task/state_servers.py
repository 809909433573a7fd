"""Where a task finds the servers that hold barriers, locks and variables."""

import atexit
import contextlib
import os
import time
from collections.abc import Callable

import psutil

from tfcluster.errors import LaunchError, SpecError
from tfcluster.names import STATE_TASK, index_of, job_of, task_name
from tfcluster.protocol.messages import NeedState
from tfcluster.system.addresses import port_of
from tfcluster.task.agent_link import AgentLink
from tfcluster.task.identity import Identity

_LONGEST_STAY = 5.0


def find_state_servers(
    identity: Identity, link: AgentLink | None, chief: str | None, start_own: Callable[[], object]
) -> dict[str, str]:
    """The ps tasks. Without any: the launcher's spare server, or else the chief's own."""
    if link:
        link.send(NeedState())
        return link.layout.state_servers
    if addresses := identity.cluster.get("ps"):
        return {task_name("ps", index): address for index, address in enumerate(addresses)}
    if address := os.environ.get("TFCLUSTER_STATE_SERVER"):  # in a pod, which has no agent
        return {STATE_TASK: address}
    if chief is None:
        raise SpecError("Shared state needs a ps, a chief or a worker in TF_CONFIG to live on.")
    address = identity.cluster[job_of(chief)][index_of(chief)]
    if chief == task_name(identity.job, identity.index):
        with contextlib.suppress(LaunchError):  # the script or its strategy has started one
            start_own()
        atexit.register(_outstay_clients, port_of(address))
    return {chief: address}


def _outstay_clients(port: int) -> None:
    """The others may still be fetching their release from the last barrier."""
    deadline = time.monotonic() + _LONGEST_STAY
    while time.monotonic() < deadline:
        open_now = [c for c in psutil.Process().net_connections("tcp") if c.status == "ESTABLISHED"]
        own = {connection.laddr.port for connection in open_now}
        if not any(c.laddr.port == port and c.raddr and c.raddr.port not in own for c in open_now):
            return
        time.sleep(0.05)
