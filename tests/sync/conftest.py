import pytest
from sync.harness import Cluster


@pytest.fixture
def start():
    """Starts clusters of plain servers and clients, and ends them after the test."""
    clusters = []

    def start(**options):
        clusters.append(Cluster(**options))
        return clusters[-1]

    yield start
    for cluster in clusters:
        cluster.close()


@pytest.fixture(scope="module")
def _warm_clusters():
    clusters = {}
    yield clusters
    for cluster in clusters.values():
        cluster.close()


@pytest.fixture
def reuse(_warm_clusters):
    """Like `start`, with the processes of earlier tests, and no state of theirs.

    What a test kills, or leaves paused or busy, is replaced. A test that changes its clients in a
    way that `task.patch` cannot undo, or needs their first steps, asks for `new_clients`.
    """
    spoiled = []

    def reuse(ps=1, shared_memory=False, new_clients=False, **options):
        cluster = _warm_clusters.pop((ps, shared_memory), None)
        if cluster and all(server.reusable for server in cluster.ps):
            _warm_clusters[ps, shared_memory] = cluster
            cluster.stop_clients(lambda _: new_clients)
            cluster.reset(**options)
        else:
            if cluster:
                cluster.close()
            cluster = Cluster(ps, shared_memory=shared_memory, **options)
            _warm_clusters[ps, shared_memory] = cluster
        spoiled.extend([cluster] if new_clients else [])
        return cluster

    yield reuse
    for cluster in _warm_clusters.values():
        # Now, so that none goes on working until the next test.
        cluster.stop_clients(
            lambda client, cluster=cluster: cluster in spoiled or not client.reusable
        )
