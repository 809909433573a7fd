"""A Slurm whose nodes are the hosts of a network, and whose controller is on the launcher's host.

It has its own munge key and socket, and commands find it through SLURM_CONF. Each node claims 4
CPUs and 2 GPUs. Slurm hands them out and sets its variables, but confines nothing.

Each daemon has a pid namespace of its own. Slurm runs as root and picks the processes to signal
from /proc, so it must see no others. The namespace also ends the jobs if the tests are killed.
"""

import os
import subprocess

from backends.services import Service, eventually
from network import require

_CONFIG = """\
ClusterName=test
SlurmctldHost=launcher
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerType=sched/builtin
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
ReturnToService=2
GresTypes=gpu
NodeName={nodes} CPUs=4 RealMemory=4000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES PreemptMode=REQUEUE GraceTime=600
PartitionName=urgent Nodes=ALL PriorityTier=2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
"""
# The shell stays, as the namespace's init, to reap orphans.
_OWN_PIDS = ["unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c", '"$@"; exit', "sh"]


class Slurm(Service):
    """Run Slurm's commands behind `prefix`."""

    HOSTS = ("a", "b")
    CLIENTS = ("srun", "scontrol")
    HELPERS = ("slurmstepd", "slurmd", "slurmctld", "slurmscriptd", "munged")

    def _set_up(self):
        require("slurmctld", "slurmd", "sbatch", "munged", "nft")
        folder, nodes = self.folder, ",".join(self.HOSTS)
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, nodes=nodes))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        for name, device in (("gpu0", "/dev/null"), ("gpu1", "/dev/zero")):
            (folder / name).symlink_to(device)
        (folder / "munge.key").touch(mode=0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        env = {"PATH": os.environ["PATH"], "SLURM_CONF": str(folder / "slurm.conf")}
        # The tests may themselves run in a job of some other Slurm.
        foreign = [name for name in os.environ if name.startswith(("SLURM", "SBATCH_", "SALLOC_"))]
        self.prefix += ["env", *(f"--unset={name}" for name in foreign)]
        self.prefix += [f"SLURM_CONF={env['SLURM_CONF']}"]

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
        launcher = [*self.network.launcher.enter_named(), *_OWN_PIDS]
        self._start("munged", [*launcher, "munged", "--foreground", "--force", *options], env)
        self._wait_until((folder / "munge.pid").exists)
        self._start("slurmctld", [*launcher, "slurmctld", "-D"], env)
        self._wait_until(lambda: "Running as primary controller" in self.logs())
        for host in self.hosts:
            self._start(
                f"slurmd-{host.name}", [*host.enter_named(), *_OWN_PIDS, "slurmd", "-D"], env
            )
        self._wait_until(self._is_free)

    def settings(self, **options):
        return {"backend": "slurm", "slurm": options}

    def admit(self, *options):
        """Makes an allocation, of both whole nodes unless `options` are given."""
        options = options or ("--nodes=2", "--ntasks=8")
        self.ask("salloc", "--no-shell", "--quiet", "--job-name=admitted", *options)
        return {"SLURM_JOB_ID": self.ask("squeue", "--noheader", "--name=admitted", "--format=%A")}

    def ask(self, *argv):
        """The output of one of Slurm's commands."""
        argv = [*self.prefix, *map(str, argv)]
        result = subprocess.run(argv, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result.stderr + self.logs()
        return result.stdout.strip()

    def job(self, number):
        """What scontrol says of a job, such as JobState and ExitCode."""
        words = self.ask("scontrol", "show", "job", number).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def reset(self):
        self.network.heal()
        if jobs := self.ask("squeue", "--noheader", "--format=%A").split():
            self.ask("scancel", "--full", "--signal=KILL", *jobs)
            self.ask("scancel", "--quiet", *jobs)
        eventually(self._is_free, explain=self.logs)
        super().reset()

    def _is_free(self):
        return self.ask("sinfo", "--noheader", "--partition=main", "--format=%t") == "idle"
