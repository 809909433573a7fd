"""Reads failures: which only noticed another, and which have a known cure."""

import re

from tfcluster.launcher.records import Attempt, last_exception
from tfcluster.launcher.stalls import awaited_in_error

_PEER_ERRORS = "UnavailableError|AbortedError|PSUnavailableError|PeerLost|BarrierBroken"
# Only TensorFlow's words: a task's own connection, say for a download, can be reset as well.
_NOTICED = re.compile(
    rf"\b({_PEER_ERRORS}|UNAVAILABLE)\b"
    r"|Collective ops is aborted|[cC]oordination service .*(error|fail|unavailable)"
)
_LINES_TO_READ = 25

PS_UNDER_MIRRORED = (
    "MultiWorkerMirroredStrategy waits for every task in TF_CONFIG, and a ps never joins it. "
    "Remove the ps job from the spec."
)

_HINTS = {
    r"create_per_worker_dataset|Attempt to convert a value \(PerReplica": (
        "Keras 3's fit() does not work under TensorFlow's multi-process strategies. Write a custom "
        "training loop, or install tf-keras and put TF_USE_LEGACY_KERAS: 1 in the spec's env."
    ),
    r"Could not start gRPC server": (
        "The task's port was taken twice. A task can have only one server, and "
        "MultiWorkerMirroredStrategy and a chief's ParameterServerStrategy start their own. Start "
        "no second one, and give a resident job that needs such a strategy `server: false`."
    ),
    r"must be configured at program startup": (
        "Create MultiWorkerMirroredStrategy before any other TensorFlow op, and only once in a "
        "process. A resident job needs `server: false` for it."
    ),
    r"takes 0 positional arguments but 1 was given": (
        "A function that is run on a cluster gets the task as its first argument."
    ),
    r"\bBdbQuit\b": (
        "The debugger was quit, or had no input. Only breakpoint() gets a prompt, and only in the "
        "task's own process or a fork of it: not pdb.set_trace(), nor a spawned child."
    ),
    r"No module named 'tensorflow'": (
        "TensorFlow is missing from the Python that ran. A command that starts with `python` "
        "runs the one that tfcluster is installed in."
    ),
}


def is_consequence(life: Attempt, last_output: str) -> bool:
    """Whether the task failed of a peer's absence, rather than of a fault of its own."""
    if life.traceback:
        return is_consequence_traceback(life.traceback)
    if life.signal_name not in (None, "SIGABRT"):
        return False
    return bool(_NOTICED.search("\n".join(last_output.splitlines()[-_LINES_TO_READ:])))


def is_consequence_traceback(traceback: str) -> bool:
    kind, message = last_exception(traceback)
    if re.fullmatch(_PEER_ERRORS, kind.rpartition(".")[2]):
        return True
    return kind.startswith("tensorflow.") and bool(_NOTICED.search(message))


def awaited_at_failure(life: Attempt, last_output: str) -> list[str]:
    """The tasks that it waited for in vain, if that is what it failed of."""
    if life.traceback:
        return awaited_in_traceback(life.traceback)
    if life.code != 1:  # not how an exception ends Python, so any timeout in the log was handled
        return []
    last_lines = "\n".join(last_output.splitlines()[-_LINES_TO_READ:])
    return awaited_in_error(last_lines.rpartition("Traceback (")[2])


def awaited_in_traceback(traceback: str) -> list[str]:
    """Whatever the error's type, since TensorFlow wraps one that is raised inside a graph."""
    return awaited_in_error(last_exception(traceback)[1])


def hints_for_text(text: str) -> list[str]:
    return [hint for pattern, hint in _HINTS.items() if re.search(pattern, text)]


def hints_for_failure(life: Attempt, last_output: str) -> list[str]:
    if life.forced and not life.traceback:
        return ["It needed longer to finish than timeouts.stop allows. Raise that."]
    if life.signal_name == "SIGKILL" and not life.ended_by and not life.traceback:
        return ["If nobody killed it, the system probably ran out of memory: see `dmesg`."]
    return hints_for_text(
        life.traceback or "\n".join(last_output.splitlines()[-4 * _LINES_TO_READ :])
    )


def waits_in_mirrored_strategy(stacks: str) -> bool:
    return bool(re.search(r'collective_all_reduce_strategy\.py", line \d+ in _initialize', stacks))
