"""Addresses as TF_CONFIG has them: "host:port", with brackets around an IPv6 host."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterable, Mapping


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def port_of(address: str) -> int:
    return int(address.rpartition(":")[2])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]").partition("%")[0])
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def all_on_loopback(cluster: Mapping[str, Iterable[str]]) -> bool:
    """Whether no task has an address for other hosts, so that its ports can be closed to them."""
    return all(is_loopback(host_of(address)) for job in cluster.values() for address in job)


def source_towards(host: str) -> str | None:
    """The address of ours that a connection to that host would have."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.connect((host, 9))  # sends nothing, and only looks up the route
        return str(sock.getsockname()[0])
    return None
