"""Reaches the nodes of a Slurm allocation with one `srun` each."""

import os
import re
import sys

from tfcluster.backends.allocation import Allocation
from tfcluster.backends.remote import BOOT
from tfcluster.errors import SpecError
from tfcluster.spec import Spec

# srun reads these as options. They describe the job's own tasks, or a step that we run inside,
# and would multiply an agent, confine it to one task's share, or take its stdio.
_NOT_FOR_AGENTS = re.compile(
    r"(SLURM|SRUN)_(NTASKS.*|NPROCS|(CPUS|TRES)_PER_.*|GPUS|GPUS_PER_.*|GRES|(CPU|GPU|MEM|TRES)_BIND"
    r".*|DISTRIBUTION|DIST_.*|EXACT|EXCLUSIVE|LABELIO|STD(IN|OUT|ERR)MODE|INPUT|OUTPUT|ERROR)"
)
_TAKES_STDIO = re.compile(r"-[lioe]|--(label|pty|input|output|error)(=|$)")
_DEFAULTS = (
    "--export=ALL",  # after `sbatch --export=NONE` a task would not even have a PATH
    "--cpu-bind=none",  # the tasks share all of the job's CPUs on a node
    "--mpi=none",
)
_REQUIRED = (
    "--nodes=1",
    "--ntasks=1",
    "--overlap",  # or it would wait for any other step, such as the one that we may run inside
    "--unbuffered",  # or srun would hold a message back until a byte in it was a line break
)


class Srun:
    name = "slurm"

    def __init__(self, spec: Spec) -> None:
        self._args = spec.slurm.srun
        for option in filter(_TAKES_STDIO.match, self._args):
            raise SpecError(
                f"slurm.srun has {option}, but srun's input and output are how tfcluster talks to "
                "a node. Remove it. Each task's output is in the run's logs."
            )
        self._allocation = Allocation.current(spec.timeouts.start)
        self.placement = self._allocation.place(spec)
        self.python = os.path.expanduser(spec.slurm.python or sys.executable)
        self.environ = {
            name: value for name, value in os.environ.items() if not _NOT_FOR_AGENTS.fullmatch(name)
        }

    def command(self, host: str) -> list[str]:
        options = [*_DEFAULTS, *self._gpus(host), *self._args, *_REQUIRED, f"--nodelist={host}"]
        return ["srun", *options, "--", self.python, "-c", BOOT]

    def diagnose(self, host: str, output: str) -> str | None:
        if "execve()" in output:
            return None
        if ending := self.interruption():
            return ending
        if re.search(r'Unable to create step|Try "srun --help"|srun: (fatal|error: Inv)', output):
            return "srun could not start a step there. Check slurm.srun against what the job has."
        return None

    def is_busy(self, output: str) -> bool:
        """srun waits for a busy controller by itself."""
        return False

    def interruption(self) -> str | None:
        return self._allocation.ending()

    def _gpus(self, host: str) -> list[str]:
        """Unasked, a step gets one task's GPUs, or is refused for wanting those of every node."""
        chosen = any(re.match("-G|--gpus|--gres", option) for option in self._args)
        count = self._allocation.nodes[host].gpus
        if count and not chosen:
            return [f"--gpus={count}"]
        return []
