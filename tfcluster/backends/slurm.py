"""Reaches the nodes of a Slurm allocation with one `srun` each."""

import os
import sys

from tfcluster.backends.allocation import Allocation
from tfcluster.backends.remote import BOOT
from tfcluster.spec import Spec


class Srun:
    name = "slurm"

    def __init__(self, spec: Spec) -> None:
        self._allocation = Allocation.current(spec.timeouts.start)
        self.placement = self._allocation.place(spec)
        self.python = os.path.expanduser(spec.slurm.python or sys.executable)
        self.environ = dict(os.environ)
        self._args = spec.slurm.srun

    def command(self, host: str) -> list[str]:
        step = ["--nodes=1", "--ntasks=1", f"--nodelist={host}", "--overlap", "--unbuffered"]
        return ["srun", *self._args, *step, "--", self.python, "-c", BOOT]

    def diagnose(self, host: str, output: str) -> str | None:
        if "Unable to create step" in output or "srun: unrecognized option" in output:
            return "srun could not start a step there. Check slurm.srun against the allocation."
        return None

    def is_busy(self, output: str) -> bool:
        return False

    def interruption(self) -> str | None:
        return self._allocation.ending()
