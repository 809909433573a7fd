"""Lets a client that never met the old server recognize a restarted one.

1. The first client to reach a server stores a random incarnation id on it.
2. It stores the list of all servers' ids on each server, unless one is there.
3. Every client compares the ids with those lists.

While one server of the original set lives, the empty successor of another cannot pass for it.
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
    servers.ping_all(deadline)
    ids = [_incarnation_id(servers, link, deadline) for link in servers.links]
    mine = {"tasks": [link.name for link in servers.links], "ids": ids}
    lists = [
        Register(servers, "incarnation lists", key_of("list"), link).update(
            lambda known: known or mine, deadline, {}
        )
        for link in servers.links
    ]
    for link, known in zip(servers.links, lists, strict=True):
        if known["tasks"] != mine["tasks"]:
            raise TFClusterError(
                f"{servers.task} expects shared state on {', '.join(mine['tasks'])}, but "
                f"{link.name} shares it with {', '.join(known['tasks'])}. Give every task the same "
                "cluster, and check that no server is left over from another run."
            )
    for index, link in enumerate(servers.links):
        if not ids[index] or any(known["ids"][index] != ids[index] for known in lists):
            link.mark_restarted()


def _incarnation_id(servers: Servers, link: ServerLink, deadline: Deadline) -> str:
    """The empty string for a server that the launcher restarted before this client first met it."""
    fresh = {"id": "" if servers.peers[link.name].lost_state else secrets.token_hex(8)}
    register = Register(servers, "incarnation ids", key_of("id"), link)
    return str(register.update(lambda found: found or fresh, deadline, {})["id"])
