"""Clusters whose workers take each other to be on several hosts.

A layout has a letter for each worker, which is its host: "aab" is two on one host and one on
another. Members on different hosts talk over TCP, which here is on loopback.
"""

import sys

import cloudpickle
from waiting import TIMEOUT

import tfcluster

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def launch(factory, layout):
    workers = {"replicas": len(layout), "server": False}
    cluster = factory(worker=workers, transport="grpc", timeouts={"sync": TIMEOUT})
    cluster.run(place, layout)
    return cluster


def place(task, layout):
    from tfcluster.task import group_setup

    group_setup.own_host = lambda shared_memory: layout[task.index]
    task.group()


def attempt(call, *args, **kwargs):
    """The result, or the error."""
    try:
        return call(*args, **kwargs)
    except (tfcluster.TFClusterError, KeyboardInterrupt) as error:
        return error


def add_ranks(task, size=1, timeout=None):
    import numpy as np

    total = attempt(task.group().all_reduce, np.full(size, task.rank + 1.0), timeout=timeout)
    return total if isinstance(total, BaseException) else sorted(set(total))


def assert_next_round_is_clean(cluster):
    count = len(cluster.cluster_spec["worker"])
    assert cluster.run(add_ranks) == [[count * (count + 1) / 2]] * count
