"""The signals that are meant for the user's commands alone."""

import signal

_WARNINGS = signal.SIGUSR1, signal.SIGUSR2


def outlive_warnings() -> None:
    """Slurm's `--signal=USR1@300` goes to every process of a job, and would end ours.

    A handler, unlike SIG_IGN, does not pass on to the programs that this process starts.
    """
    for number in _WARNINGS:
        signal.signal(number, lambda *_: None)


def heed_warnings() -> None:
    """For a fork that goes on to run the user's script."""
    for number in _WARNINGS:
        signal.signal(number, signal.SIG_DFL)
