"""Keeps a proxy from capturing cluster traffic, in a process that no agent has prepared."""

import os
from collections.abc import Iterable

from tfcluster.system.addresses import host_of


def grpc_proxy() -> tuple[str | None, list[str]]:
    """The variable that gives gRPC a proxy, if one does, and the hosts that are exempt."""
    names = ("grpc_proxy", "https_proxy", "http_proxy")  # the first that is set counts
    name = next((name for name in names if name in os.environ), "")
    exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", "")).split(",")
    return name if os.environ.get(name) else None, exempt


def bypass_proxy(addresses: Iterable[str]) -> None:
    """gRPC sends even loopback traffic to a proxy, and then hangs. Other clients keep theirs."""
    name, exempt = grpc_proxy()
    if name:
        hosts = dict.fromkeys([*exempt, *map(host_of, addresses)])
        os.environ["no_grpc_proxy"] = ",".join(filter(None, hosts))
