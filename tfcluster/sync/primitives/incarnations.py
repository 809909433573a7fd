"""Lets a client that never met the old server recognize a restarted one.

Each server gets a random stamp, and keeps a copy of everyone's. While one server of the original
set lives, an empty successor of another cannot pass for it.
"""

import secrets

from tfcluster.errors import TFClusterError
from tfcluster.sync.operations.call_threads import key_of
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.primitives.register import Register
from tfcluster.sync.rpc.link import ServerLink
from tfcluster.sync.rpc.servers import Servers


def check_incarnations(servers: Servers, deadline: Deadline) -> None:
    """Connects to every server, and marks those that have lost their state."""
    servers.call_each([(link, link.ping) for link in servers.links], deadline)
    stamps = [_stamp(servers, link, deadline) for link in servers.links]
    mine = {"tasks": [link.name for link in servers.links], "stamps": stamps}
    rolls = [
        Register(servers, "rolls", key_of("roll"), link).update(
            lambda roll: roll or mine, deadline, {}
        )
        for link in servers.links
    ]
    for link, roll in zip(servers.links, rolls, strict=True):
        if roll["tasks"] != mine["tasks"]:
            raise TFClusterError(
                f"{servers.task} expects shared state on {', '.join(mine['tasks'])}, but "
                f"{link.name} shares it with {', '.join(roll['tasks'])}. Give every task the same "
                "cluster, and check that no server is left over from another run."
            )
    for index, link in enumerate(servers.links):
        if not stamps[index] or any(roll["stamps"][index] != stamps[index] for roll in rolls):
            link.mark_restarted()


def _stamp(servers: Servers, link: ServerLink, deadline: Deadline) -> str:
    """The empty string for a server that the launcher restarted before this client first met it."""
    fresh = {"stamp": "" if servers.peers[link.name].lost_state else secrets.token_hex(8)}
    cell = Register(servers, "stamps", key_of("stamp"), link)
    return str(cell.update(lambda stamp: stamp or fresh, deadline, {})["stamp"])
