"""Prints the seconds of one barrier of N processes, on torch's TCPStore and on gloo."""

import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch.distributed as dist

COUNT = int(sys.argv[1])


def median_seconds(wait: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(rounds):
            wait()
        times.append((time.perf_counter() - start) / rounds)
    return statistics.median(times[1:])


def member(rank: int) -> None:
    store = dist.TCPStore("127.0.0.1", 29500, COUNT, is_master=rank == 0)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=COUNT)
    keys = (f"round{number}" for number in range(10**9))

    def on_the_store() -> None:
        key = next(keys)
        if hasattr(store, "barrier"):  # one round trip
            store.barrier(key, COUNT)
        else:
            if store.add(key, 1) == COUNT:
                store.set(f"{key}/done", "")
            store.wait([f"{key}/done"])

    figures = {
        "TCPStore": median_seconds(on_the_store, 4000 // COUNT),
        "gloo": median_seconds(dist.barrier, 1000 // COUNT),
    }
    dist.barrier()
    if rank == 0:
        print(json.dumps(figures), flush=True)


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
members = [
    multiprocessing.get_context("fork").Process(target=member, args=[r]) for r in range(COUNT)
]
for process in members:
    process.start()
for process in members:
    process.join()
