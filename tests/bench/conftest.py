import pytest
from bench.warm import SHORTEST, use_warm_fork_server
from cli.in_process import run_command

from tfcluster.bench import testbed
from tfcluster.bench.result import Metric, Result


@pytest.fixture
def quick(tf_cluster_factory, monkeypatch):
    """Options for the shortest possible run."""
    use_warm_fork_server(tf_cluster_factory, monkeypatch)
    return SHORTEST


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
def command(monkeypatch, tmp_path):
    """Runs `tfcluster bench` in this process, and returns its exit status and its output."""
    monkeypatch.chdir(tmp_path)
    return lambda *args: run_command("bench", *args)
