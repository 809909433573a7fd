"""`tfcluster doctor`: tries out this host. Each check returns a `Finding`.

`trial` starts a tiny cluster. `versions`, `network`, `limits` and `gpus` check what they are named
for. Only tasks import TensorFlow, so a broken install is a finding and not a crash.

It may import `client/` and all below it.
"""

from collections.abc import Callable, Iterator

from tfcluster.doctor.finding import Finding
from tfcluster.doctor.gpus import check_gpus
from tfcluster.doctor.limits import check_memory, check_open_files, check_threads
from tfcluster.doctor.network import check_loopback_binder, check_proxy
from tfcluster.doctor.trial import Trial
from tfcluster.doctor.versions import check_versions


def examine(timeout: float) -> Iterator[tuple[str, Finding]]:
    """Yields each check's name and finding as it is made. `timeout` is for each cluster step."""
    yield "versions", _run_check(check_versions)
    trial = Trial(timeout)
    try:
        yield "cluster", _run_check(trial.check_cluster)
        yield "shared memory", _run_check(trial.check_shared_memory)
        yield "loopback guard", _run_check(lambda: check_loopback_binder(trial.addresses))
    finally:
        trial.close()
    yield "proxy", _run_check(lambda: check_proxy(trial.works))
    yield "open files", _run_check(check_open_files)
    yield "threads", _run_check(lambda: check_threads(trial.threads_per_task))
    yield "memory", _run_check(check_memory)
    yield "GPUs", _run_check(lambda: check_gpus(timeout if trial.works else None))


def _run_check(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except Exception as error:  # the host may be broken in any way, and the other checks can help
        return Finding(
            "problem",
            f"The check itself failed with {type(error).__name__}: {error}",
            "See to the other findings, then reinstall tfcluster in a new virtual environment.",
        )
