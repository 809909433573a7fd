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
