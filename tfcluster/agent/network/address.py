"""The address at which the other hosts reach this one."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator

import psutil

from tfcluster.errors import SpecError
from tfcluster.system.addresses import is_loopback, source_towards

_ANYWHERE = "192.0.2.255"  # reserved for documentation, so only a default route leads there


def own_address(choice: str) -> str:
    """`choice` is "auto", an interface, a subnet, or an address or name. Raises SpecError."""
    interfaces = _interfaces()
    all_addresses = [address for addresses in interfaces.values() for address in addresses]
    if choice == "auto":
        outward = (each for each in _guesses(all_addresses) if each and not is_loopback(each))
        return next(outward, "127.0.0.1")
    if interfaces.get(choice):
        return interfaces[choice][0]
    with contextlib.suppress(ValueError, OSError, StopIteration):
        if "/" in choice:
            subnet = ipaddress.ip_network(choice, strict=False)
            return next(each for each in all_addresses if ipaddress.ip_address(each) in subnet)
        socket.getaddrinfo(choice.strip("[]"), None)
        return choice.strip("[]")
    has = ", ".join(f"{name} ({' '.join(found)})" for name, found in interfaces.items() if found)
    raise SpecError(
        f'The address "{choice}" is no interface or subnet of this host, and no name that it can '
        f"look up. It has {has}. Change the back end's `address`."
    )


def _interfaces() -> dict[str, list[str]]:
    """The addresses of each interface that is up, with IPv4 first and no link-local ones."""
    states = psutil.net_if_stats()
    return {
        name: [
            entry.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for entry in entries
            if entry.family == family and "%" not in entry.address
        ]
        for name, entries in psutil.net_if_addrs().items()
        if name not in states or states[name].isup
    }


def _guesses(own: list[str]) -> Iterator[str | None]:
    """Best first: the address by which the launcher reached this host is known to work."""
    if launcher := os.environ.get("SLURM_LAUNCH_NODE_IPADDR"):
        yield source_towards(launcher)  # SSH_CONNECTION would be the login node's
    elif len(words := os.environ.get("SSH_CONNECTION", "").split()) == 4 and words[2] in own:
        yield words[2]
    yield source_towards(_ANYWHERE)
    yield from own
