import json
import subprocess
import sys
from pathlib import Path

import pytest
from cli.in_process import output_of
from programs import ROOT, TFCLUSTER

WHO = "import os, sys; print(os.environ['TFCLUSTER_TASK'], *sys.argv[1:])"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("args", [["--help"], ["check", ROOT / "configs/digits.yaml"]])
def test_help_and_check_import_no_tensorflow(program, args):
    screen = program(sys.executable, "-X", "importtime", *TFCLUSTER[1:], *args).finish().screen
    assert "| tfcluster.cli" in screen
    assert "| tensorflow" not in screen
    assert " numpy" not in screen


def test_the_installed_command_is_the_same_program():
    command = Path(sys.executable).with_name("tfcluster")
    assert subprocess.check_output([command, "-h"]) == subprocess.check_output([*TFCLUSTER, "-h"])


def test_what_check_prints_is_a_spec_that_checks_the_same(tmp_path):
    (tmp_path / "a.yaml").write_text("env: {A: 010, B: no}\njobs: {PS: 2, worker: {command: env}}")
    args = ["check", "--set", "jobs.worker.replicas=3"]
    resolved = json.loads(output_of(*args, "a.yaml", "--json"))
    assert resolved["env"] == {"A": "010", "B": "no"}
    assert [job["replicas"] for job in resolved["jobs"].values()] == [2, 3]
    (tmp_path / "b.yaml").write_text(output_of(*args, "a.yaml"))
    assert json.loads(output_of("check", "b.yaml", "--json")) == resolved
    assert not (tmp_path / ".tfcluster").exists()


def test_check_prints_the_schema():
    schema = json.loads(output_of("check", "--schema"))
    assert "jobs" in schema["properties"]


def test_check_warns_of_what_run_refuses(program, tmp_path):
    (tmp_path / "a.yaml").write_text("backend: ssh\njobs: {worker: {command: no-such-program}}")
    screen = output_of("check", "a.yaml")
    assert "Warning: backend: ssh has no host for worker" in screen
    assert 'worker:0 cannot run "no-such-program"' in screen
    assert "has no host for worker" in program(*TFCLUSTER, "run", "a.yaml").finish(2).screen


def test_a_wrong_spec_gets_one_message_and_starts_nothing(program, tmp_path):
    (tmp_path / "a.yaml").write_text("jobs:\n  worker:\n    replica: 2\n")
    (line,) = program(*TFCLUSTER, "run", "a.yaml").finish(2).screen.splitlines()
    assert line.endswith('a.yaml:3: jobs.worker.replica is not a setting. Did you mean "replicas"?')
    assert not (tmp_path / ".tfcluster").exists()


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        ([], "Give a spec, or a command after --"),
        (["python", "train.py"], "-- python train.py"),
        (["train.py"], "-- python train.py"),
        (["a.yaml", "--workers", "2"], "--set jobs.worker.replicas"),
        (["--workers", "-1", "--", "true"], "--workers"),
    ],
)
def test_wrong_usage_says_what_to_type(args, advice):
    assert advice in output_of("run", *args, code=2)


def test_a_run_folder_that_cannot_be_made_is_refused(program):
    run = program(*TFCLUSTER, "run", "--run-dir", "/proc/no/way", "--", "true")
    assert "Choose another with --run-dir" in run.finish(2).screen


def test_the_second_form_runs_the_command_on_every_job_but_ps(program):
    flags = ["--ps", "1", "--workers", "2", "--chief", "--evaluator"]
    run = program(*TFCLUSTER, "run", *flags, "--", "python", "-c", WHO, "--", "--help").finish()
    for task in ("chief:0", "worker:0", "worker:1", "evaluator:0"):
        assert run.lines_of(task) == [f"{task} -- --help"]
    assert run.lines_of("ps:0") == []


def test_on_chooses_the_jobs(program):
    flags = ["--chief", "--evaluator", "--on", "chief,evaluator"]
    run = program(*TFCLUSTER, "run", *flags, "--", "python", "-c", WHO).finish()
    assert [bool(run.lines_of(f"{job}:0")) for job in ("chief", "evaluator", "worker")] == [1, 1, 0]


def test_overrides_more_arguments_and_a_chosen_folder(run_spec, tmp_path):
    jobs = {"worker": {"command": ["python", "-c", WHO]}}
    args = ["--set", "jobs.worker.replicas=2", "--run-dir", "my run", "--", "a b", "$HOME"]
    for _ in range(2):
        run_spec(jobs, *args).finish()
    assert (tmp_path / "my run/logs/worker-1.log").read_text() == "worker:1 a b $HOME\n"
    summary = json.loads((tmp_path / "my run/summary.json").read_text())
    assert (summary["format"], summary["status"], summary["cause"]) == (1, "succeeded", None)
    assert {(t["exit_code"], t["restarts"]) for t in summary["tasks"].values()} == {(0, 0)}
    assert not (tmp_path / ".tfcluster").exists()
