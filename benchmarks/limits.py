"""Many tasks, variables and operations: time and memory must grow no faster than the work.

Each figure is the cost of one unit of work at the largest size, over that at the smallest.

    python -m benchmarks.limits [--shrink N] [tasks] [variables] [operations]
"""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import psutil

import tfcluster
from benchmarks.figure import Figure, interleaved, seconds
from benchmarks.runner import run_groups
from tfcluster.backends.local import AgentPool
from tfcluster.bench import stock
from tfcluster.client.launching import launch_from

TASKS = 8, 16, 32, 64
VARIABLES = 1_250, 2_500, 5_000, 10_000
OPERATIONS = 250_000, 500_000, 750_000, 1_000_000

_SLACK = 1.5  # for noise and caches. At eight times the size, a square law would show as 8
_REPEATS, _ROUNDS = 3, 50
_REFERENCE = "bare TensorFlow addition"  # shows what a crowd of processes costs this machine

Costs = dict[str, float]
"""By a name that ends in its unit."""


def tasks(shrink: int = 1) -> Iterator[Figure]:
    yield from _growth("task", _at_each(TASKS, shrink, _with_tasks))


def variables(shrink: int = 1) -> Iterator[Figure]:
    yield from _growth("variable", _at_each(VARIABLES, shrink, _with_variables))


def operations(shrink: int = 1) -> Iterator[Figure]:
    """One cluster runs all sizes. The first is the warm-up: it fills the ps's cache of requests."""
    costs, memory, done = {}, {}, 0
    with tfcluster.launch(ps=1, worker=2, echo=False) as cluster:
        for size in OPERATIONS:
            rounds = (size // shrink - done) // 8  # of four operations on each of two workers
            took = seconds(partial(cluster.run, _mixed_operations, 4 * rounds))
            done += 8 * rounds
            costs[done] = {"time us": took / (8 * rounds) * 1e6}
            memory[done] = {task.name: _private_bytes(task.pid) for task in cluster}
        (total,) = cluster.run(lambda task: int(task.variable("counter").read()), on="worker:0")
    assert total == done // 2, f"{total} of {done // 2} additions were applied"
    yield from _growth("operation", costs)
    first, *_, last = memory
    for task in "ps:0", "worker:0":
        growth = (memory[last][task] - memory[first][task]) / (last - first)
        detail = ", ".join(f"{each[task] / 1e6:.1f}" for each in memory.values()) + " MB"
        yield Figure(f"growth of {task} with each operation", growth, " B", detail, at_most=5)


def _mixed_operations(task: tfcluster.Task, count: int) -> None:
    counter, barrier = task.variable("counter", 0), task.barrier("mixed", via="server")
    for _ in range(count // 4):
        counter.assign_add(1)
        counter.fetch_add(1)
        counter.read()
        barrier.wait()


def _at_each(
    sizes: tuple[int, ...], shrink: int, measure: Callable[[AgentPool, int], Costs]
) -> dict[int, Costs]:
    """Costs for each unit, without the one import of TensorFlow that would flatter large sizes."""
    agents = AgentPool(warm=True)
    try:
        launch_from(agents, ps=1, echo=False).close()
        return {
            size: {name: cost / size for name, cost in measure(agents, size).items()}
            for size in (max(each // shrink, 2) for each in sizes)
        }
    finally:
        agents.close()


def _with_tasks(agents: AgentPool, count: int) -> Costs:
    start = time.perf_counter()
    with launch_from(agents, ps=1, worker=count - 1, echo=False) as cluster:
        costs = {"start ms": (time.perf_counter() - start) * 1e3}
        costs["first use ms"] = seconds(partial(cluster.run, _open_counter)) * 1e3
        cluster.run(_open_bare_counter)
        for step in _STEPS.values():
            cluster.run(_repeat, step, 1)
        scale = count / (count - 1) / _ROUNDS * 1e6  # the ps takes no steps of its own

        def time_each() -> Costs:
            return {
                f"{name} us": seconds(partial(cluster.run, _repeat, step, _ROUNDS)) * scale
                for name, step in _STEPS.items()
            }

        costs |= interleaved(_REPEATS, time_each)
        (total,) = cluster.run(lambda task: int(task.state["counter"].read()), on="worker:0")
        assert total == (count - 1) * (_REPEATS * _ROUNDS + 1), "an addition was lost or doubled"
        costs["memory MB"] = sum(_private_bytes(task.pid) for task in cluster) / 1e6
        costs["stop ms"] = seconds(cluster.close) * 1e3
    return costs


def _open_counter(task: tfcluster.Task) -> None:
    task.state["counter"] = task.variable("counter", 0)


def _open_bare_counter(task: tfcluster.Task) -> None:
    import tensorflow as tf

    config = tf.compat.v1.ConfigProto(device_filters=["/job:ps"])
    with tf.Graph().as_default(), tf.device(stock.ps_device(0)):
        variable = stock.zeros("bare", ())
        add = stock.add(variable, 1)
        session = tf.compat.v1.Session(f"grpc://{task.cluster_spec['ps'][0]}", config=config)
    session.run(variable.initializer)

    def bare() -> None:
        with contextlib.suppress(tf.errors.AbortedError):  # "received twice"
            session.run(add)

    task.state["bare"] = bare


def _take_lock(task: tfcluster.Task) -> None:
    with task.lock("contended"):
        pass


_STEPS: dict[str, Callable[[tfcluster.Task], object]] = {
    "barrier": lambda task: task.barrier("agent").wait(),
    "server barrier": lambda task: task.barrier("server", via="server").wait(),
    "addition": lambda task: task.state["counter"].assign_add(1),
    "lock": _take_lock,
    _REFERENCE: lambda task: task.state["bare"](),
}


def _repeat(task: tfcluster.Task, step: Callable[[tfcluster.Task], object], count: int) -> None:
    for _ in range(count):
        step(task)


def _with_variables(agents: AgentPool, count: int) -> Costs:
    with (
        tempfile.TemporaryDirectory() as folder,
        launch_from(agents, ps=2, worker=1, echo=False) as cluster,
    ):
        cluster.run(_use_variables, "warm", 8, f"{folder}/warm")
        before = {task.name: _private_bytes(task.pid) for task in cluster}
        (costs,) = cluster.run(_use_variables, "v", count, folder)
        grown = {task.name: _private_bytes(task.pid) - before[task.name] for task in cluster}
    return costs | {
        "memory of the ps tasks KB": (grown["ps:0"] + grown["ps:1"]) / 1e3,
        "memory of the worker KB": grown["worker:0"] / 1e3,
    }


def _use_variables(task: tfcluster.Task, prefix: str, count: int, folder: str) -> Costs:
    names, made = [f"{prefix}{index}" for index in range(count)], []
    stages = {
        "creation": lambda: made.extend(task.variable(n, i) for i, n in enumerate(names)),
        "saving": lambda: task.save(folder),
        "addition": lambda: [variable.assign_add(1) for variable in made],
        "restoring": lambda: task.restore(folder),
    }
    costs = {f"{name} us": seconds(stage) * 1e6 for name, stage in stages.items()}
    assert [variable.read() for variable in made] == list(range(count))
    return costs


def _private_bytes(pid: int) -> int:
    """Unlike the resident size, it leaves out what the tasks share with the fork server."""
    return psutil.Process(pid).memory_full_info().uss


def _growth(unit_of_work: str, costs: Mapping[int, Costs]) -> Iterator[Figure]:
    first, *_, last = costs
    for label in costs[first]:
        name, _, unit = label.rpartition(" ")
        each = ", ".join(f"{found[label]:.3g}" for found in costs.values())
        title = f"{name} per {unit_of_work}, {last:,} / {first:,}"
        growth = costs[last][label] / costs[first][label]
        yield Figure(
            title, growth, "x", f"{each} {unit}", at_most=None if name == _REFERENCE else _SLACK
        )


def main() -> None:
    groups = {each.__name__: each for each in (tasks, variables, operations)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits")
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="divide the sizes by N")
    run_groups(parser, groups, lambda options: options.shrink)


if __name__ == "__main__":
    main()
