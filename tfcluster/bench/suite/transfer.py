"""What it costs stock TensorFlow to move one vector, beside what the machine can do."""

from __future__ import annotations

import socket
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tfcluster.bench import arguments, defaults, stock
from tfcluster.bench.arguments import Values
from tfcluster.bench.payload import mismatch_in, vector
from tfcluster.bench.result import Case, Metric, Result
from tfcluster.bench.testbed import Options, Testbed
from tfcluster.bench.timing import Durations, Timing, measure
from tfcluster.bench.units import parameter
from tfcluster.sync.values.arrays import Array
from tfcluster.system.addresses import host_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tfcluster.client.cluster import Cluster
    from tfcluster.task.handle import Task

RATE = Metric("rate", "B/s", "higher")

_COPIES = 10  # four variables, and a remote fetch as a tensor, a message and bytes on each side
_SOCKET_TIMEOUT = 600.0


def transfer(*, size: Values = defaults.TRANSFER_SIZES, **options: Unpack[Options]) -> Result:
    """Rates of additions, feeds and fetches, and of a copy in memory and a TCP stream."""
    bed = Testbed("transfer", **options)
    sizes = arguments.sizes("size", size)
    bed.require_memory(f"A vector of {parameter('size', sizes[-1])}", _COPIES * sizes[-1], tasks=2)
    stock.check_tensor(sizes[-1], "Choose a smaller size.")
    ways = [
        ("add", "one-process", partial(_add_here, device="/device:CPU:0")),
        ("add", "two-processes", partial(_add_on_ps)),
        ("feed", "local-session", partial(_feed, remote=False)),
        ("feed", "remote-session", partial(_feed, remote=True)),
        ("fetch", "local-session", partial(_fetch, remote=False)),
        ("fetch", "remote-session", partial(_fetch, remote=True)),
    ]
    bed.expect(len(sizes) * (len(ways) + 2))
    launch = partial(bed.launch, {"ps": 1, "worker": 1}, malloc="system")
    with bed:
        with launch() as cluster:
            if cluster.run(_has_gpu)[0]:
                ways.insert(2, ("add", "host-to-gpu", partial(_add_here, device="/device:GPU:0")))
                bed.expect(len(sizes) * (len(ways) + 2))
        for each in sizes:
            with launch() as cluster:  # a server keeps its variables for as long as it lives
                for op, name, function in ways:
                    case: Case = {"size": each, "op": op}
                    timing = bed.time(cluster, case, name, function, each // 4)
                    bed.add(case, name, RATE, timing.rates(each))
                _run_limits(bed, cluster, each)
    return bed.result(size=sizes)


def _run_limits(bed: Testbed, cluster: Cluster, size: int) -> None:
    """What the machine can do at best: a copy in memory, and one TCP stream."""
    case: Case = {"size": size}
    timing = bed.time(cluster, case, "memory-copy", _copy, size // 4)
    bed.add(case, "memory-copy", RATE, timing.rates(size))
    (address,) = cluster.run(_listen, on="ps")
    (received,) = cluster.submit(_receive, size // 4, on="ps")
    timing = bed.time(cluster, case, "tcp", _send, size // 4, address)
    bed.verify(case, "tcp", received.result())
    bed.add(case, "tcp", RATE, timing.rates(size))


def _has_gpu(task: Task) -> bool:
    import tensorflow as tf

    return bool(tf.config.list_physical_devices("GPU"))


def _add_here(task: Task, durations: Durations, length: int, device: str) -> Timing:
    with stock.session_on(task, remote=False) as session:
        return _add(task, durations, length, session, device)


def _add_on_ps(task: Task, durations: Durations, length: int) -> Timing:
    import tensorflow as tf

    with (
        tf.Graph().as_default(),
        tf.device(stock.own_device(task)),
        task.session(config=stock.config()) as session,
    ):
        return _add(task, durations, length, session, stock.ps_device(0))


def _add(task: Task, durations: Durations, length: int, session: Any, device: str) -> Timing:
    """From a variable on the current device to one on `device`."""
    import tensorflow as tf

    value = stock.holding(session, "source", vector(length)).read_value()
    with tf.device(device):
        total = stock.zeros("added", (length,))
        add = stock.add(total, value)
    session.run(total.initializer)
    timing = measure(task, session.make_callable(add), durations)
    timing.mismatch = mismatch_in([session.run(total)], length, sum(timing.steps))
    return timing


def _feed(task: Task, durations: Durations, length: int, remote: bool) -> Timing:
    import tensorflow as tf

    with stock.session_on(task, remote) as session:
        total = stock.zeros("fed", (length,))
        fed = tf.compat.v1.placeholder(tf.float32, (length,))
        session.run(total.initializer)
        # Added, since an assignment could keep a pointer to the array and move nothing.
        step = partial(session.run, stock.add(total, fed), {fed: vector(length)})
        timing = measure(task, step, durations)
        timing.mismatch = mismatch_in([session.run(total)], length, sum(timing.steps))
    return timing


def _fetch(task: Task, durations: Durations, length: int, remote: bool) -> Timing:
    with stock.session_on(task, remote) as session:
        source = stock.holding(session, "fetched", vector(length))
        fetch = session.make_callable(source.read_value())
        latest: list[Array] = []

        def step() -> None:
            latest.clear()
            latest.append(fetch())

        timing = measure(task, step, durations)
    timing.mismatch = mismatch_in(latest, length, 1)
    return timing


def _copy(task: Task, durations: Durations, length: int) -> Timing:
    target = np.zeros(length, np.float32)
    timing = measure(task, partial(np.copyto, target, vector(length)), durations)
    timing.mismatch = mismatch_in([target], length, 1)
    return timing


def _listen(task: Task) -> tuple[str, int]:
    """Only on the address that the task has in the cluster."""
    host = host_of(task.cluster_spec[task.job][task.index])
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = task.state["listener"] = socket.create_server((host, 0), family=family)
    listener.settimeout(_SOCKET_TIMEOUT)
    return host, listener.getsockname()[1]


def _receive(task: Task, length: int) -> str | None:
    target = np.zeros(length, np.float32)
    with task.state.pop("listener") as listener:
        connection, _ = listener.accept()
    with connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        space, filled = target.data.cast("B"), 0
        while count := connection.recv_into(space[filled:], 0, socket.MSG_WAITALL):
            filled = (filled + count) % len(space)
            if not filled:
                connection.sendall(b"!")
    return mismatch_in([target], length, 1)


def _send(task: Task, durations: Durations, length: int, address: tuple[str, int]) -> Timing:
    data = vector(length).data
    with socket.create_connection(address, _SOCKET_TIMEOUT) as connection:
        connection.settimeout(None)  # with one, each call would poll first
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def step() -> None:
            connection.sendall(data)
            connection.recv(1)  # like an addition, it is done when it has arrived

        return measure(task, step, durations)
