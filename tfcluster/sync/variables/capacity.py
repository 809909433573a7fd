"""Refuses what the servers cannot have the memory for, before it gets one of them killed.

Linux grants each block and kills the process once too many are filled, so there would be no error
to report. The servers are asked with stock ops, which read the kernel's figures. The estimate errs
towards yes, and a server that has no such files is trusted.
"""

import re
from collections import Counter
from functools import partial

import tensorflow as tf

from tfcluster.errors import OutOfMemory, StepFailed
from tfcluster.names import list_tasks
from tfcluster.sync.operations.call_threads import CallThread
from tfcluster.sync.operations.deadline import Deadline
from tfcluster.sync.primitives.register import all_documents
from tfcluster.sync.rpc.graph import raw
from tfcluster.sync.rpc.link import ServerLink
from tfcluster.sync.rpc.servers import Servers
from tfcluster.sync.rpc.session import FeedsAndFetches
from tfcluster.sync.values.layout import Layout
from tfcluster.sync.variables import entries
from tfcluster.system.addresses import host_of

CHECKED_BYTES = 256 << 20
"""From this size on, asking costs little beside filling the memory."""

_FILES = [
    "/proc/meminfo",
    "/proc/self/status",
    "/sys/fs/cgroup/memory.max",  # a container's limit, as a bare number
    "/sys/fs/cgroup/memory/memory.limit_in_bytes",
]


def require_room(servers: Servers, layout: Layout, deadline: Deadline) -> None:
    """Raises OutOfMemory unless the servers may have room for one more copy of a variable."""
    if layout.nbytes < CHECKED_BYTES:
        return
    reports = servers.call_each([(link, partial(_ask, link)) for link in servers.links], deadline)
    held: Counter[int] = Counter()
    for each in entries.layouts_in(all_documents(servers, entries.TABLE, deadline)).values():
        held.update(dict.fromkeys(each.servers, each.nbytes // len(each.servers)))
    hosts: dict[str, list[int]] = {}
    for index in layout.servers:
        hosts.setdefault(host_of(servers.links[index].address), []).append(index)
    for together in hosts.values():
        need = layout.nbytes * len(together) // len(layout.servers)
        most = _most_memory([reports[index] for index in together])
        if most is not None and need > (room := most - sum(held[index] for index in together)):
            names = list_tasks([servers.links[index].name for index in together])
            raise OutOfMemory(
                f"{names} would need {need / 1e9:,.1f} GB more, and at most "
                f"{max(room, 0) / 1e9:,.1f} GB are free there"
            )


def _most_memory(reports: list[str]) -> int | None:
    """What the servers of one host can have in all. They may reuse what they have freed."""

    def figure(report: str, name: str) -> int:
        found = re.search(rf"(?m)^{name}:\s*(\d+) kB", report)
        return 1024 * int(found[1]) if found else 0

    if not (available := figure(reports[0], "MemAvailable")):
        return None
    most = available + sum(figure(report, "VmRSS") for report in reports)
    limits = [re.search(r"(?m)^\d+$", report) for report in reports]
    if all(limits):
        most = min(most, sum(int(limit[0]) for limit in limits if limit))
    return most + figure(reports[0], "SwapFree")


def _ask(link: ServerLink, thread: CallThread) -> str:
    try:
        return b"\n".join(link.run(thread, (_read_files,))[0]).decode(errors="replace")
    except StepFailed:
        return ""


def _read_files() -> FeedsAndFetches:
    # ReadFile would not do, since the kernel gives these files a size of 0.
    lines = tf.data.TextLineDataset(raw.MatchingFiles(pattern=_FILES))
    return [], [lines.batch(10_000).get_single_element()]
