"""What a put or a get says when it has waited long. `others` are the tasks on the other side."""

import logging

from tfcluster.errors import ClusterTimeout
from tfcluster.names import list_tasks
from tfcluster.peers import Peers
from tfcluster.sync.queues.steps import Side

_log = logging.getLogger("tfcluster")

_STATE: dict[Side, str] = {"put": "full", "get": "empty"}
_AWAITED: dict[Side, str] = {"put": "take an item", "get": "put an item"}
_ADVICE: dict[Side, str] = {
    "put": "Add consumers, or raise the capacity or the timeout. The item was not put.",
    "get": "Close the queue after its last item, or raise the timeout.",
}


def awaited(others: list[str], peers: Peers) -> list[str]:
    """Those that may still act. If all have gone for good, then it is they who are at fault."""
    return [task for task in others if not peers[task].gone or peers[task].returning] or others


def timeout_error(
    name: str, side: Side, waited: float, others: list[str], peers: Peers
) -> ClusterTimeout:
    head = f'Queue "{name}" timed out after {waited:.1f} s: it is {_STATE[side]}, and'
    if not others:
        return ClusterTimeout(
            f"{head} no task has ever tried to {_AWAITED[side]}. Check that the other tasks use "
            f"this name. {_ADVICE[side]}"
        )
    tasks = awaited(others, peers)
    gone = [task for task in others if peers[task].gone][:3]
    fates = "".join(
        f" {task} {peers[task].reason.partition(':')[0] or 'has left'}." for task in gone
    )
    log = peers[tasks[0]].log
    return ClusterTimeout(
        f"{head} {list_tasks(tasks)} did not {_AWAITED[side]}.{fates} {_ADVICE[side]}"
        + (f" Log: {log}" if log else "")
    )


def warn_slow(name: str, side: Side, waited: float, others: list[str], peers: Peers) -> None:
    _log.warning(
        'Queue "%s" is %s, and has waited over %.0f s for %s to %s.',
        *(name, _STATE[side], waited),
        *(list_tasks(awaited(others, peers)) or "some task", _AWAITED[side]),
    )
