"""Keeps a proxy from capturing cluster traffic, in a process that no agent has prepared."""

import os
from collections.abc import Iterable


def bypass_proxy(addresses: Iterable[str]) -> None:
    """gRPC sends even loopback traffic to a proxy, and then hangs. Other clients keep theirs."""
    names = ("grpc_proxy", "https_proxy", "http_proxy")  # the first that is set counts
    if next((os.environ[name] for name in names if name in os.environ), ""):
        exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", "")).split(",")
        hosts = [address.rpartition(":")[0].strip("[]") for address in addresses]
        os.environ["no_grpc_proxy"] = ",".join(filter(None, dict.fromkeys([*exempt, *hosts])))
