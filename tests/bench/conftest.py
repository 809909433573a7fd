import sys

import pytest

from tfcluster.bench import testbed
from tfcluster.bench.result import Metric, Result
from tfcluster.cli import main


class BorrowedPool:
    """Outlives each benchmark, so that all share the other tests' import of TensorFlow."""

    def __init__(self, pool):
        self.take, self.give_back = pool.take, pool.give_back

    def close(self):
        pass


@pytest.fixture
def quick(tf_cluster_factory, monkeypatch):
    """Options for the shortest possible run."""
    monkeypatch.setattr(testbed, "AgentPool", lambda warm: BorrowedPool(tf_cluster_factory._agents))
    return {"seconds": 0.01, "repeats": 2, "warmup": 0}


@pytest.fixture
def sabotage(monkeypatch):
    """Has a function run in every worker of each cluster, before the benchmark does."""

    def install(function):
        launch = testbed.Testbed.launch

        def launch_and_spoil(self, *args, **kwargs):
            cluster = launch(self, *args, **kwargs)
            cluster.run(function)
            return cluster

        monkeypatch.setattr(testbed.Testbed, "launch", launch_and_spoil)

    return install


@pytest.fixture
def made_up():
    """A result with two sizes and two contenders, whose rates and memory can be scaled."""

    def make(rate=1.0, memory=1.0, benchmark="ps", sizes=(4000, 128_000_000)):
        aggregate, peak = Metric("aggregate", "B/s", "higher"), Metric("peak", "B", "lower")
        rows = []
        for size in sizes:
            for name, base in (("tfcluster", 4e9), ("stock", 1e9)):
                samples = [base * rate * factor for factor in (0.98, 1.0, 1.02)]
                rows.append(aggregate.row({"size": size, "op": "push"}, name, samples))
                rows.append(peak.row({"size": size}, name, [2 * size * memory]))
        hardware = {"cpu": "Abacus", "cores": 2}
        return Result(benchmark, "2030-01-02T03:04:05+00:00", {}, {"numpy": "2"}, hardware, rows)

    return make


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs it in this process, and returns its exit status and its output."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["tfcluster", "bench", *args])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    return run
