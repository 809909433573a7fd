import pytest


@pytest.fixture(scope="module")
def cluster(tf_cluster_factory):
    """Tests take as many of the workers as they need. `plain` runs Keras alone."""
    job = {"server": False, "threads": 1}
    jobs = {"worker": {**job, "replicas": 5}, "plain": job}
    with tf_cluster_factory(jobs=jobs, timeouts={"sync": 100}) as cluster:
        yield cluster
