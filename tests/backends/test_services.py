"""The other tests here trust the services to show what is left on a host."""

import subprocess

from waiting import until


def test_a_login_is_on_its_own_host_and_what_it_leaves_is_found(sshd):
    command = "hostname; echo $HOME; setsid sleep 600 >/dev/null 2>&1 &"
    output = subprocess.check_output([*sshd.prefix, "ssh", *sshd.args, "b", command], text=True)
    a, b, _ = sshd.hosts
    assert output.split() == ["b", str(sshd.home(b))]
    until(lambda: sshd.strays(b) == ["sleep 600"])
    assert sshd.strays(a) == []
    sshd.reset()
    sshd.assert_idle()


def test_a_step_is_on_its_own_node_and_what_it_runs_is_found(slurm):
    assert sorted(slurm.ask("srun", "--nodes=2", "hostname").split()) == ["a", "b"]
    slurm.ask("sbatch", "--nodelist=b", "--output=/dev/null", "--wrap=exec sleep 600")
    until(lambda: slurm.strays(slurm.network["b"]) == ["sleep 600"])
    slurm.reset()
    slurm.assert_idle()
