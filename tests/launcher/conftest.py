import pytest
from waiting import TIMEOUT


@pytest.fixture
def run_here(tf_cluster_factory, tmp_path, monkeypatch):
    """Runs commands to their end from this process, and returns the closed cluster.

    It takes a tenth of the time of `run_spec`, for tests that are not about `tfcluster run` itself.
    """

    def run(jobs, environ=None, **settings):
        for name, value in (environ or {}).items():
            monkeypatch.setenv(name, value)
        with tf_cluster_factory(jobs=jobs, workdir=tmp_path, **settings) as cluster:
            cluster.wait(TIMEOUT)
        return cluster

    return run
