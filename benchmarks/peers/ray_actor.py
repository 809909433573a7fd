"""A parameter server as a Ray actor. Prints the seconds of a call, or of a push and a pull."""

import json
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import ray

SIZE = int(sys.argv[1]) // 4


@ray.remote
class Server:
    def __init__(self) -> None:
        self.weights = np.zeros(SIZE, np.float32)

    def nothing(self) -> None:
        pass

    def push(self, update: np.ndarray) -> None:
        self.weights += update

    def pull(self) -> np.ndarray:
        return self.weights


def median_seconds(step: Callable[[], object], count: int) -> float:
    times = []
    for _ in range(2 * count):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[count:])  # by then the whole object store has been touched


ray.init(include_dashboard=False, object_store_memory=10**9, _node_ip_address="127.0.0.1")
server, update = Server.remote(), np.ones(SIZE, np.float32)
if SIZE:
    figures = {
        "ray push": median_seconds(lambda: ray.get(server.push.remote(update)), 50),
        "ray pull": median_seconds(lambda: ray.get(server.pull.remote()), 50),
    }
    assert (ray.get(server.pull.remote()) == 100).all()
else:
    figures = {"ray call": median_seconds(lambda: ray.get(server.nothing.remote()), 2000)}
ray.shutdown()
print(json.dumps(figures))
