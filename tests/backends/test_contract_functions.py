"""What every back end does with functions. The tests of one back end share a cluster."""

import json
import os
import socket
import time
from types import SimpleNamespace

import numpy as np
import pytest
from effort import scaled
from sync.barriers.contract import BarrierContract, names

import tfcluster

JOBS = {"ps": 1, "worker": {"replicas": 4, "server": False}}


@pytest.fixture(scope="class")
def service(request):
    service = request.getfixturevalue(request.cls.SERVICE)
    yield service
    service.reset()


@pytest.fixture(scope="class")
def cluster(service, tf_cluster_factory):
    if not service.hosts:
        cluster = tf_cluster_factory(jobs=JOBS)
    else:  # on two hosts, since each costs an import of TensorFlow
        hosts = {"hosts": ["a", "b"]} if "hosts" in service.settings() else {}
        cluster = service.launch(service.admit(), jobs=JOBS, **hosts)
    with cluster:
        yield cluster
    service.assert_idle()


class Functions:
    def test_functions_run_on_every_host_and_large_values_travel_both_ways(self, service, cluster):
        noise = np.random.default_rng(0).bytes(3_000_000)
        results = cluster.run(lambda task, data: (socket.gethostname(), data[::-1]), noise)
        assert {host for host, _ in results} == set(service.HOSTS[:2] or [socket.gethostname()])
        assert [data == noise[::-1] for _, data in results] == [True] * 4

    def test_an_error_comes_back_with_its_task_and_traceback(self, cluster):
        def divide(task):
            return 1 / (task.index - 2)

        with pytest.raises(
            tfcluster.TaskFailed, match=r"(?s)in divide.*ZeroDivisionError"
        ) as caught:
            cluster.run(divide)
        assert caught.value.task == "worker:2"

    def test_a_restarted_task_keeps_its_address_and_serves_there(self, cluster):
        def serve(task):
            return task.attempt, task.server.target.rpartition(":")[2]

        worker = cluster["worker:0"]
        address, ((attempt, _),) = worker.address, cluster.run(serve, on=worker.name)
        worker.restart()
        assert worker.address == address
        assert cluster.run(serve, on=worker.name) == [(attempt + 1, address.rpartition(":")[2])]

    def test_collectives_reach_every_host(self, cluster):
        def reduce(task):
            group = task.group()
            total = group.all_reduce(np.full(1_000_000, task.index))
            return set(total), group.all_gather(task.index), group.broadcast(task.index, root=3)

        assert cluster.run(reduce) == [({6}, [0, 1, 2, 3], 3)] * 4

    def test_a_barrier_does_not_wait_for_a_delayed_acknowledgement(self, cluster):
        def meet(task):
            barrier, passed = task.barrier("quick"), []
            for _ in range(50):
                barrier.wait()
                passed.append(time.monotonic())
            return np.median(np.diff(passed))

        assert max(cluster.run(meet)) < 0.035  # TCP delays one by 40 ms


class VariablesAndTraining:
    def test_no_update_of_a_variable_is_lost_or_read_half_applied(self, cluster):
        def update(task):
            counter, large = task.variable("counter", 0), task.variable("large", np.zeros(500_000))
            drawn = [int(counter.fetch_add(1)) for _ in range(25)]
            for _ in range(3):
                large.assign_add(np.ones(500_000))
                assert np.ptp(large.read()) == 0
            guarded = task.variable("guarded", 0)
            with task.lock("lock"):
                guarded.assign(guarded.read() + 1)
            task.barrier("updated", via="server").wait()
            return drawn, (large.read()[0], int(guarded.read()))

        drawn, totals = zip(*cluster.run(update, timeout=120), strict=True)
        assert sorted(np.concatenate(drawn)) == list(range(100))
        assert totals == ((12, 4),) * 4

    def test_replicas_train_in_step(self, cluster):
        def train(task):
            import tensorflow as tf

            weight = tf.Variable([0.0])
            shared = task.share([weight], mode="sync")
            for _ in range(20):
                weight.assign_sub(0.5 * (weight - task.index))
                shared.sync()
            return float(weight[0])

        assert cluster.run(train, timeout=120) == pytest.approx([1.5] * 4, abs=1e-3)

    def test_a_collective_strategy_trains(self, cluster):
        def train(task):
            import tensorflow as tf

            config = json.loads(os.environ["TF_CONFIG"])
            del config["cluster"]["ps"]  # which the strategy would wait for
            os.environ["TF_CONFIG"] = json.dumps(config)
            strategy = tf.distribute.MultiWorkerMirroredStrategy()
            with strategy.scope():
                weight = tf.Variable(0.0, aggregation=tf.VariableAggregation.MEAN)
            for _ in range(20):
                strategy.run(lambda: weight.assign_sub(0.5 * (weight - task.index)))
            return float(weight.numpy())

        restart(cluster, names(4))  # it must come before any op
        try:
            assert cluster.run(train, timeout=120) == pytest.approx([1.5] * 4, abs=1e-3)
        finally:
            restart(cluster, names(4))


def restart(cluster, tasks):
    for task in tasks:
        cluster[task].restart()


class TaskOnHost:
    """A task's handle, whose pid is one that this process may signal."""

    def __init__(self, site, handle):
        self._site, self._handle = site, handle

    def __getattr__(self, name):
        return getattr(self._handle, name)

    @property
    def pid(self):
        if not self._site.hosts:
            return self._handle.pid
        (host,) = [h for h in self._site.hosts if self._handle.address.startswith(f"{h.address}:")]
        return host.process(self._handle.pid).pid


class FirstWorkers:
    """Makes the shared cluster look like a new one with fewer workers."""

    def __init__(self, site, cluster, count, touched):
        self._site, self._cluster, self._group, self._touched = site, cluster, names(count), touched

    def __getitem__(self, name):
        self._touched.add(name)
        return TaskOnHost(self._site, self._cluster[name])

    def submit(self, function, *args, on=None):
        self._touched.update([on] if isinstance(on, str) else on or self._group)  # may stay in it
        return self._cluster.submit(self._narrowed(function), *args, on=on or self._group)

    def run(self, function, *args, on=None):
        return self._cluster.run(self._narrowed(function), *args, on=on or self._group)

    def _narrowed(self, function):
        group = self._group

        def call(task, *args):
            def barrier(name, among, via):
                return task.barrier(name, among or group, via)

            return function(
                SimpleNamespace(name=task.name, index=task.index, barrier=barrier), *args
            )

        return call


class Barriers(BarrierContract):
    ROUNDS = 300

    @pytest.fixture
    def via(self):
        return "auto"

    @pytest.fixture
    def workers(self, service, cluster):
        touched = set()
        yield lambda count: FirstWorkers(service, cluster, count, touched)
        restart(cluster, touched)


class TestSsh(Functions, Barriers, VariablesAndTraining):
    SERVICE = "sshd_service"


# A quick run leaves these to ssh. Barriers across hosts take the same code on every back end, and
# variables and training need nothing of one but addresses.
class TestSlurm(Functions, *scaled((), (Barriers, VariablesAndTraining))):
    SERVICE = "slurm_service"


class TestLocal(Functions, Barriers, *scaled((), (VariablesAndTraining,))):
    SERVICE = "local_service"
