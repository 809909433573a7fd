"""Tries out this host. TensorFlow is imported only by tasks, so a broken one is just a finding."""

from collections.abc import Callable, Iterator

from tfcluster.doctor.finding import Finding
from tfcluster.doctor.gpus import check_gpus
from tfcluster.doctor.limits import check_memory, check_open_files, check_threads
from tfcluster.doctor.network import check_guard, check_proxy
from tfcluster.doctor.trial import Trial
from tfcluster.doctor.versions import check_versions


def examine(timeout: float) -> Iterator[tuple[str, Finding]]:
    """Yields each check's name and finding as it is made. `timeout` is for each cluster step."""
    yield "versions", _attempt(check_versions)
    trial = Trial(timeout)
    try:
        yield "cluster", _attempt(trial.check_cluster)
        yield "shared memory", _attempt(trial.check_shared_memory)
        yield "loopback guard", _attempt(lambda: check_guard(trial.addresses))
    finally:
        trial.close()
    yield "proxy", _attempt(lambda: check_proxy(trial.works))
    yield "open files", _attempt(check_open_files)
    yield "threads", _attempt(lambda: check_threads(trial.threads_per_task))
    yield "memory", _attempt(check_memory)
    yield "GPUs", _attempt(lambda: check_gpus(timeout if trial.works else None))


def _attempt(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except Exception as error:  # the host may be broken in any way, and the other checks can help
        return Finding(
            "problem",
            f"The check itself failed with {type(error).__name__}: {error}",
            "See to the other findings, then reinstall tfcluster in a new virtual environment.",
        )
