"""Makes a communicator, for a group's first round and for the first after a break.

1. Each member joins at rank 0, and says which host it is on.
2. Once all have, rank 0 sends them the roster.
3. Each links to the lower ranks that it needs, and a host's leader passes on the workspace.
4. Each says that it is linked, and rank 0 tells all to go.

If any connection ends before that, all start again from step 1. So members may come, give up and be
restarted in any order, and a communicator only ever joins calls that are under way at one time.
"""

import asyncio
import contextlib
import errno
import mmap
import os
import secrets
import socket
from collections.abc import Coroutine, Sequence
from typing import Any

from tfcluster.collectives.exchange.communicator import Communicator
from tfcluster.collectives.exchange.links import peek
from tfcluster.collectives.exchange.workspace import workspace_bytes
from tfcluster.collectives.membership.endpoint import Endpoint
from tfcluster.collectives.membership.handshake import Document, receive_document, send_document
from tfcluster.errors import LaunchError

_LONGEST_PAUSE = 0.1
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Rendezvous:
    def __init__(self, endpoint: Endpoint, key: str, members: Sequence[str]) -> None:
        self._endpoint, self._key, self._members = endpoint, key, members
        self._rank = members.index(endpoint.book.task)

    async def meet(self, history: Document) -> tuple[Communicator, list[Document]]:
        """Returns what each member said as it joined, with its `history`. Cancel it to give up."""
        own = {"host": self._endpoint.book.host, "incarnation": self._endpoint.incarnation}
        pause = 0.002
        while True:
            try:
                return await self._try({**own, **history})
            except OSError as error:
                if error.errno in _EXHAUSTED:
                    raise LaunchError(
                        f"{self._endpoint.book.task} cannot connect to its group: "
                        f"{error.strerror}. Raise its limits, such as `ulimit -n`."
                    ) from None
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _try(self, own: Document) -> tuple[Communicator, list[Document]]:
        with contextlib.ExitStack() as joins, contextlib.ExitStack() as links:
            if self._rank:
                control = [joins.enter_context(await self._dial(0, "join", **own))]
                roster = await receive_document(control[0])
            else:
                joined = await self._accept("join", range(1, len(self._members)), "", joins)
                control = [sock for _, sock in joined.values()]
                roster = {
                    "id": secrets.token_hex(8),
                    "all": [own, *(d for d, _ in joined.values())],
                }
                for sock in control:
                    await send_document(sock, roster)

            async def link() -> Communicator:
                communicator = await self._link(roster, links)
                if self._rank:
                    await send_document(control[0], {})
                return communicator

            communicator, *_ = await _together(link(), *map(receive_document, control))
            for sock in () if self._rank else control:
                with contextlib.suppress(
                    OSError
                ):  # too late to start again: others may have gone on
                    await send_document(sock, {})
            links.pop_all()
        return communicator, roster["all"]

    async def _link(self, roster: Document, links: contextlib.ExitStack) -> Communicator:
        by_host: dict[object, list[int]] = {}
        for rank, member in enumerate(roster["all"]):
            by_host.setdefault(member["host"] or rank, []).append(rank)
        hosts, me = list(by_host.values()), self._rank
        local = next(ranks for ranks in hosts if me in ranks)
        needed = {*local, *(ranks[0] for ranks in hosts if me == local[0])}
        sockets: dict[int, socket.socket] = {}

        async def dial(rank: int) -> None:
            sockets[rank] = links.enter_context(await self._dial(rank, "link", id=roster["id"]))

        await _together(*(dial(rank) for rank in needed if rank < me))
        higher = [rank for rank in needed if rank > me]
        for rank, (_, sock) in (await self._accept("link", higher, roster["id"], links)).items():
            sockets[rank] = sock
        size = workspace_bytes(len(local), len(hosts))
        if me == local[0]:
            memory = _share_memory(size, [sockets[rank] for rank in local[1:]])
        else:
            memory = await _receive_memory(size, sockets[local[0]])
        return Communicator(roster["id"], me, hosts, sockets, memory)

    async def _dial(self, rank: int, kind: str, **details: object) -> socket.socket:
        request = {"kind": kind, "group": self._key, "rank": self._rank, "id": "", **details}
        return await self._endpoint.dial(self._members[rank], request)

    async def _accept(
        self, kind: str, ranks: Sequence[int], roster: str, stack: contextlib.ExitStack
    ) -> dict[int, tuple[Document, socket.socket]]:
        """Waits until each of the ranks has a connection of this kind open."""
        inbox = self._endpoint.inbox(self._key)
        while True:
            inbox.changed.clear()
            calls = [inbox.calls.get((kind, rank)) for rank in ranks]
            if all(call and call[0]["id"] == roster for call in calls) and not any(
                call and peek(call[1]) == b"" for call in calls
            ):
                taken = {rank: inbox.calls.pop((kind, rank)) for rank in ranks}
                for _, sock in taken.values():
                    stack.enter_context(sock)
                return taken
            await inbox.changed.wait()


def _share_memory(size: int, neighbours: Sequence[socket.socket]) -> mmap.mmap:
    if not neighbours:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with open(os.memfd_create("tfcluster-group"), "r+b", buffering=0) as file:
        file.truncate(size)
        for sock in neighbours:
            socket.send_fds(sock, [b"m"], [file.fileno()])
        return mmap.mmap(file.fileno(), size)


async def _receive_memory(size: int, leader: socket.socket) -> mmap.mmap:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(leader, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(leader)
    data, descriptors, _, _ = socket.recv_fds(leader, 1, 1)
    if not descriptors:  # the kernel drops one for which there is no room
        code = errno.EMFILE if data else errno.ECONNRESET
        raise OSError(code, os.strerror(code))
    with open(descriptors[0], "r+b", buffering=0) as file:
        return mmap.mmap(file.fileno(), size)


async def _together(*work: Coroutine[Any, Any, Any]) -> list[Any]:
    """If one fails, the others have ended too before it raises, so their sockets can be closed."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
