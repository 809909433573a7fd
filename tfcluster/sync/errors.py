"""Errors of this package's own. A process that unpickles one need not import TensorFlow."""

from tfcluster.errors import TFClusterError


class Abandoned(TFClusterError):
    """Ends a call after `close`, and a helper's work once nobody waits for it."""

    def __init__(self, message: str = "The connection to the shared state was closed.") -> None:
        super().__init__(message)


class StepFailed(TFClusterError):
    """A step failed for a reason that does not show which server is at fault."""


class ResourceMissing(StepFailed):
    """A step named a resource that its server does not have."""


class OutOfMemory(StepFailed):
    """A server has no memory for a variable or an update."""


def explain_memory(error: OutOfMemory, what: str) -> OutOfMemory:
    return OutOfMemory(
        f"There is no memory for {what}: {error}. Add ps tasks on other hosts, give them more "
        "memory, or make variables smaller or delete some. An update takes room for a second copy."
    )
