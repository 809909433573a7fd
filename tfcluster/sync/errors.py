"""What the failure of a step says about a server. It imports no TensorFlow."""

from tfcluster.errors import OutOfMemory, StepFailed


class ResourceMissing(StepFailed):
    """A step named a resource that its server does not have."""


def explain_memory(error: OutOfMemory, what: str) -> OutOfMemory:
    return OutOfMemory(
        f"There is no memory for {what}: {error}. Add ps tasks on other hosts, give them more "
        "memory, or make variables smaller or delete some. An update takes room for a second copy."
    )
