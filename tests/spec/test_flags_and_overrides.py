"""What the command line adds to a spec, or builds one from."""

import pytest

from tfcluster.errors import SpecError
from tfcluster.spec import spec_from_flags

SPEC = """
    x-job: &job {replicas: 2, command: python t.py, env: {A: 1}}
    jobs: {ps: 2, worker: *job, Actor: *job}
"""


def from_flags(**changes):
    flags = {"ps": 1, "workers": 2, "chief": False, "evaluator": False, "on": None}
    return spec_from_flags(**{**flags, "preload": False, "command": ["python", "t.py"], **changes})


def test_an_override_does_not_leak_through_an_anchor(load):
    jobs = load(SPEC, overrides=["jobs.Worker.replicas=8", "jobs.worker.env.a.b=010"]).jobs
    assert (jobs["worker"].replicas, jobs["worker"].env) == (8, {"A": "1", "a.b": "010"})
    assert (jobs["Actor"].replicas, jobs["Actor"].env) == (2, {"A": "1"})


def test_overrides_work_on_short_forms_and_missing_sections(load):
    spec = load(SPEC, overrides=["jobs.ps.ports=[1, 2]", "timeouts.run=1m", "jobs.chief=1"])
    assert (spec.jobs["ps"].replicas, spec.jobs["ps"].ports) == (2, (1, 2))
    assert (spec.timeouts.run, spec.tasks[-1]) == (60, "chief:0")


def test_a_count_for_a_job_keeps_its_other_settings(load):
    job = load(SPEC, overrides=["jobs.actor=5"]).jobs["Actor"]
    assert (job.replicas, job.command) == (5, ("python", "t.py"))


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("jobs.worker.replicas", "Write KEY=VALUE"),
        ("jobs..replicas=1", "Write KEY=VALUE"),
        ("jobs.worker.replicas=-1", "jobs.worker.replicas must be"),
        ("jobs.ps.replica=1", 'jobs.ps.replica is not a setting. Did you mean "replicas"?'),
        ("jobs.wroker.replicas=1", 'jobs.wroker is no job of this spec. Did you mean "worker"?'),
        ("jobs.wroker=1", 'jobs.wroker is no job of this spec. Did you mean "worker"?'),
        ("jobs.worker.command.0=x", "jobs.worker.command has no keys"),
        ("env.A=[", "This is not valid YAML"),
    ],
)
def test_a_wrong_override_is_quoted(refusal, override, problem):
    assert refusal(SPEC, overrides=[override]).startswith(f"--set {override}: {problem}")


def test_extra_arguments_go_to_every_command(load, refusal):
    commands = [job.command for job in load(SPEC, extra_args=["a b", "&&"]).jobs.values()]
    assert commands == [None, *[("python", "t.py", "a b", "&&")] * 2]
    assert "no job with a command" in refusal("jobs: {ps: 1}", extra_args=["-v"])


def test_the_command_runs_on_all_but_the_ps():
    spec = from_flags(chief=True, evaluator=True, preload=True, overrides=["jobs.ps=2"])
    assert spec.tasks == ["chief:0", "worker:0", "worker:1", "ps:0", "ps:1", "evaluator:0"]
    preloaded = [name for name, job in spec.jobs.items() if job.command and job.preload]
    assert preloaded == ["chief", "worker", "evaluator"]


def test_on_chooses_the_jobs():
    spec = from_flags(chief=True, on=["Chief,ps"])
    assert [name for name, job in spec.jobs.items() if job.command] == ["chief", "ps"]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["python", "-u", "src/my train.py"], "my-train"),
        (["python3", "-m", "pkg.train"], "train"),
        (["/opt/bin/python", "train.py"], "train"),
        (["python", "-c", "pass"], "cluster"),
        (["env"], "cluster"),
    ],
)
def test_the_name_comes_from_the_command(command, name):
    assert from_flags(command=command).name == name


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"workers": -1}, "--workers: .* 0 or more"),
        ({"workers": 0}, "No job would run the command"),
        ({"on": ["chief"]}, "--on: .* Add it with --chief"),
        ({"on": ["workers"]}, '--on: .* Did you mean "worker"'),
        ({"on": ["worker"], "command": []}, "--on: There is no command"),
        ({"preload": True, "command": ["ls"]}, "--preload: .* does not start with python"),
    ],
)
def test_wrong_flags_are_named(changes, message):
    with pytest.raises(SpecError, match=f"^{message}"):
        from_flags(**changes)
