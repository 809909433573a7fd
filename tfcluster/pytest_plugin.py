"""The fixtures and the marker. Every pytest run loads this, so it imports the rest on first use."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tfcluster.client.cluster import Cluster
    from tfcluster.testing.factory import ClusterFactory


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "tfcluster(spec=None, **jobs): the cluster that the tf_cluster fixture starts. "
        "It takes the arguments of tfcluster.launch.",
    )


@pytest.fixture(scope="session")
def tf_cluster_factory(pytestconfig: pytest.Config) -> Iterator["ClusterFactory"]:
    """Like tfcluster.launch, but from a warm fork server. For fixtures of any scope."""
    from tfcluster.testing.factory import ClusterFactory

    factory = ClusterFactory(echo=pytestconfig.getoption("capture", None) == "no")
    pytestconfig.pluginmanager.register(factory)
    try:
        yield factory
    finally:
        pytestconfig.pluginmanager.unregister(factory)
        factory.close()


@pytest.fixture
def tf_cluster(
    request: pytest.FixtureRequest, tf_cluster_factory: "ClusterFactory"
) -> Iterator["Cluster"]:
    """Fresh processes for one test, as its tfcluster marker says: by default 1 ps, 2 workers."""
    from tfcluster.client.launching import has_jobs
    from tfcluster.testing.leaks import no_new_children

    marker = request.node.get_closest_marker("tfcluster")
    args, kwargs = (marker.args, marker.kwargs) if marker else ((), {})
    if not args and not has_jobs(kwargs):
        kwargs = {"ps": 1, "worker": 2, **kwargs}
    with no_new_children(), tf_cluster_factory(*args, **kwargs) as cluster:
        yield cluster
