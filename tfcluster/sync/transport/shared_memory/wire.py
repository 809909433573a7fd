"""The requests to a ps's segment service: one JSON packet each, with descriptors."""

import hashlib
import json
import socket
from collections.abc import Sequence
from typing import Any

from tfcluster.system.linux import is_own_user

Packet = dict[str, Any]


def service_name(address: str) -> str:
    """Abstract names belong to a network namespace, so only the server's own host finds this."""
    return "\0tfcluster-segments-" + hashlib.blake2b(address.encode(), digest_size=12).hexdigest()


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def connect(address: str, timeout: float) -> socket.socket:
    """Raises OSError where the server is on another host, or runs no service."""
    sock = new_socket()
    try:
        sock.settimeout(timeout)
        sock.connect(service_name(address))
        if not is_own_user(sock):
            raise PermissionError("the service belongs to another user")
    except BaseException:
        sock.close()
        raise
    return sock


def send(sock: socket.socket, packet: Packet, descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(sock, [json.dumps(packet).encode()], descriptors)


def receive(sock: socket.socket) -> tuple[Packet, list[int]]:
    """An empty packet stands for the end of the connection."""
    room = socket.CMSG_SPACE(2 * 4)
    data, extras, _, _ = sock.recvmsg(1 << 14, room, socket.MSG_CMSG_CLOEXEC)
    descriptors = [fd for _, _, packed in extras for fd in memoryview(packed).cast("i")]
    return json.loads(data) if data else {}, descriptors
