"""Prints the seconds of one all-reduce of each size, by gloo or by tfcluster, in the same loop.

    all_reduce.py gloo|tfcluster MEMBERS HOSTS BYTES...

With more than one host, each is a network namespace, and a bridge joins them.
"""

import atexit
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np

CONTENDER, MEMBERS, HOSTS, SIZES = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]
ROUND_SECONDS = 0.15
ROUNDS = 7  # of which the first two are the warm-up

Prepare = Callable[[np.ndarray], Callable[[], np.ndarray]]


def address(rank: int) -> str:
    return "127.0.0.1" if HOSTS == 1 else f"192.0.2.{rank * HOSTS // MEMBERS + 1}"


def gloo(rank: int) -> Prepare:
    """In place, which is its fastest way."""
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if HOSTS == 1 else "wire"
    store = dist.TCPStore(address(0), 29500, MEMBERS, is_master=rank == 0)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=MEMBERS)
    atexit.register(dist.destroy_process_group)

    def prepare(array: np.ndarray) -> Callable[[], np.ndarray]:
        tensor = torch.from_numpy(array)
        return lambda: dist.all_reduce(tensor) or array

    return prepare


def ours(rank: int) -> Prepare:
    import tfcluster

    cluster = {"worker": [f"{address(each)}:{20000 + each}" for each in range(MEMBERS)]}
    config = {"cluster": cluster, "task": {"type": "worker", "index": rank}}
    os.environ.update(TF_CONFIG=json.dumps(config), TFCLUSTER_SECRET="benchmark")
    group = tfcluster.current_task().group()
    return lambda array: lambda: group.all_reduce(array)


def member(rank: int) -> None:
    prepare, figures = (gloo if CONTENDER == "gloo" else ours)(rank), {}
    for size in SIZES:
        value = np.ones(int(size) // 4, np.float32)
        before, step = peak_memory(), prepare(value)
        assert step().min() == MEMBERS
        times, count = [], 2
        for _ in range(ROUNDS):
            start = time.perf_counter()
            for _ in range(count):
                step()
            total = prepare(np.array([time.perf_counter() - start]))()[0]
            times.append(total / MEMBERS / count)
            count = max(2, round(ROUND_SECONDS / times[-1]))
        figures[f"{CONTENDER} {size}"] = statistics.median(times[2:])
        figures[f"{CONTENDER} {size} memory"] = peak_memory() - before
    if rank == 0:
        print(json.dumps(figures), flush=True)


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def new_host(number: int) -> list[str]:
    """Returns what goes before a command to run it there. The host ends with this process."""
    holder = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; exec sleep 600"], stdout=subprocess.PIPE
    )
    holder.stdout.readline()
    enter = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
    port = f"link add port{number} type veth peer name wire netns {holder.pid}"
    configure([], port, f"link set port{number} master hub up")
    own = f"address add 192.0.2.{number + 1}/24 dev wire"
    configure(enter, own, "link set wire up", "link set lo up")
    return enter


def configure(enter: list[str], *lines: str) -> None:
    subprocess.run([*enter, "ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)


if "RANK" in os.environ:
    member(int(os.environ["RANK"]))
else:
    hosts = [[]]
    if HOSTS > 1:
        configure([], "link add hub type bridge", "link set hub up")
        hosts = [new_host(number) for number in range(HOSTS)]
    members = [
        subprocess.Popen(
            [*hosts[rank * HOSTS // MEMBERS], sys.executable, *sys.argv],
            env={**os.environ, "RANK": str(rank)},
        )
        for rank in range(MEMBERS)
    ]
    sys.exit(max(abs(each.wait()) for each in members))
