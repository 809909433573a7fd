"""What the script asks of Slurm, and what it hands to the launcher."""

import re
import subprocess
from dataclasses import replace

import pytest
from backends.hostile import HOSTILE
from programs import TFCLUSTER

from tfcluster.backends.sbatch import batch_script
from tfcluster.errors import SpecError
from tfcluster.spec import load_spec, place_tasks, spec_from_dict

GPU_JOBS = {"chief": {"gpus": 1}, "ps": 2, "worker": {"replicas": 2, "gpus": 2, "threads": 4}}


def asked(given="", **data):
    script = batch_script(spec_from_dict(data), given.split())
    return " ".join(re.findall(r"(?m)^#SBATCH (.*)$", script)).removeprefix("--job-name=cluster ")


def received_spec(spec, folder):
    """Runs the script with an interpreter that only saves its stdin, and loads that."""
    python = folder / "my $python's"
    python.write_text("#!/bin/sh\nexec cat > received.yaml")
    python.chmod(0o755)
    spec = replace(spec, slurm=replace(spec.slurm, python=str(python)))
    (folder / "job.sh").write_text(batch_script(spec, []))
    subprocess.run(["bash", "job.sh"], cwd=folder, check=True)
    return replace(load_spec(folder / "received.yaml"), slurm=spec.slurm), spec


@pytest.mark.parametrize(
    ("jobs", "given", "expected"),
    [
        ({"ps": 1, "worker": 2}, "", "--ntasks=3"),
        ({"ps": 1, "worker": {"threads": 4}}, "-N 2", "--ntasks=2 --cpus-per-task=4 -N 2"),
        ({"worker": {"threads": 4}}, "-c8 --ntasks-per-node=1", "-c8 --ntasks-per-node=1"),
        (GPU_JOBS, "", "--ntasks=3 --gpus-per-task=2 --cpus-per-task=4"),
        (GPU_JOBS, "-c1 --gres gpu:a100:4", "--ntasks=3 -c1 --gres gpu:a100:4"),
        (GPU_JOBS, "-c1 -p gpu", "--ntasks=3 --gpus-per-task=2 -c1 -p gpu"),
        ({"ps": {"hosts": ["big"]}, "worker": 2}, "", "--nodelist=big --ntasks=3"),
    ],
)
def test_it_asks_for_what_the_spec_needs_unless_told_otherwise(jobs, given, expected):
    assert asked(given, jobs=jobs, backend="slurm") == expected


def test_named_nodes_are_asked_for_and_the_command_line_wins():
    options = {"sbatch": ["--time=5", "-c1"]}
    assert asked("--time=9", jobs=GPU_JOBS, backend="slurm", hosts=["a", "b"], slurm=options) == (
        "--nodelist=a,b --nodes=2 --ntasks-per-node=3 --gpus-per-node=3 --time=5 -c1 --time=9"
    )


@pytest.mark.parametrize("given", [["--comment=a\nb"], ["-J", ""], ["x.sh"], ["--time=1", "x.sh"]])
def test_what_cannot_be_an_option_is_refused(given):
    with pytest.raises(SpecError, match=re.escape(repr(given[-1]))):
        batch_script(spec_from_dict({"jobs": {"worker": 1}}), given)


def test_the_launcher_gets_the_very_spec(tmp_path):
    texts = [*HOSTILE, "\nEND_OF_SPEC\ntouch pwned\n", "\n#SBATCH --hold", "010", "1e3", "no", "~"]
    env = {f"V{index}": text for index, text in enumerate(texts)}
    jobs = {"worker": {"command": ["echo", *texts], "env": env}}
    got, sent = received_spec(spec_from_dict({"jobs": jobs, "env": env}), tmp_path)
    assert got == replace(sent, backend="slurm")
    assert not (tmp_path / "pwned").exists()


def test_a_hostfile_is_read_when_the_script_is_made(tmp_path):
    (tmp_path / "hosts").write_text("a slots=1\nb slots=3\n")
    data = {"jobs": {"ps": 2, "worker": 2}, "backend": "slurm", "hosts": str(tmp_path / "hosts")}
    got, sent = received_spec(spec_from_dict(data), tmp_path)
    placed = place_tasks(sent)
    (tmp_path / "hosts").unlink()
    assert place_tasks(got) == placed


def test_the_hosts_of_ssh_are_not_taken_for_nodes(tmp_path):
    data = {"jobs": {"ps": {"hosts": ["me@big"]}, "worker": 1}, "backend": "ssh", "hosts": ["x"]}
    got, sent = received_spec(spec_from_dict(data), tmp_path)
    assert (got.hosts, got.jobs["ps"].hosts, asked(**data)) == (None, None, "--ntasks=2")
    assert "its hosts are left out" in batch_script(sent, [])


def test_slurm_reads_options_as_they_were_given(slurm, tmp_path):
    (tmp_path / "spec.yaml").write_text("jobs: {worker: 3}")
    comment = " ".join(HOSTILE).translate({10: None, 13: None}) + " HetJob packjob \\"
    spec = load_spec(tmp_path / "spec.yaml", overrides=["name=hetjob"])
    (tmp_path / "job.sh").write_text(batch_script(spec, ["--hold", "--comment", comment]))
    slurm.ask("sbatch", tmp_path / "job.sh")
    assert slurm.ask("squeue", "--noheader", "--format=%j %C %k") == f"hetjob 3 {comment}"


def test_submit_passes_on_a_refusal_beside_what_it_asked_for(slurm, program, tmp_path):
    (tmp_path / "spec.yaml").write_text("jobs: {worker: 3}")
    submit = [*slurm.prefix, *TFCLUSTER, "submit", "spec.yaml", "--"]
    env = {"SBATCH_PARTITION": "main"}
    screen = program(*submit, "-p", "nowhere", env=env).finish(1).screen
    assert "Asking Slurm for --job-name=spec --ntasks=3 -p nowhere\n" in screen
    assert "invalid partition specified: nowhere" in screen


def test_submit_gets_what_it_prints_whatever_sbatchs_variables_say(slurm, program, tmp_path):
    (tmp_path / "spec.yaml").write_text("jobs: {worker: {gpus: 1}}\nslurm: {sbatch: --time=5}")
    env = {"SBATCH_JOB_NAME": "x", "SBATCH_TIMELIMIT": "9", "SBATCH_GPUS": "4", "SBATCH_WCKEY": "k"}
    env["SBATCH_EXPORT"] = "ALL,TOKEN=hush"
    submit = program(*slurm.prefix, *TFCLUSTER, "submit", "spec.yaml", "--", "--hold", env=env)
    screen = submit.finish().screen
    assert "for --job-name=spec --ntasks=1 --gpus-per-task=1 --time=5 --hold\n" in screen
    assert "SBATCH_WCKEY=k applies" in screen
    assert "hush" not in screen
    job = slurm.job(*submit.expect(r"Submitted batch job (\d+)"))
    assert (job["JobName"], job["TimeLimit"], job.get("TresPerJob")) == ("spec", "00:05:00", None)


def test_submit_without_slurm_says_where_to_go(program, tmp_path):
    (tmp_path / "spec.yaml").write_text("jobs: {worker: 3}")
    run = program(*TFCLUSTER, "submit", "spec.yaml", env={"PATH": str(tmp_path)}).finish(1)
    assert "sbatch could not be run: No such file or directory. Submit from a login" in run.screen
    run = program(*TFCLUSTER, "submit", "spec.yaml", "--nodes=2").finish(2)
    assert "The options of sbatch go after --" in run.screen
