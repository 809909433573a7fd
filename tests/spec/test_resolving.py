"""What a valid spec resolves to."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from tfcluster.spec import Job, Timeouts, json_schema, load_spec, spec_from_dict

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
RUNS = {"command": "python t.py"}
EVERY_KEY = """\
format: 1
name: digits
workdir: .
env: {DATA: digits.npz}
x-anything: [1]
jobs:
  ps: 2
  worker:
    replicas: 2
    command: python train.py --epochs 3
    env: {BATCH: 64}
    preload: true
    restarts: 1
    threads: 3
    gpus: 0.5
    ports: [2222, 2223]
    server: false
    hosts: [a, b]
wait_for: [worker]
restarts: 2
timeouts: {start: 1m30s, run: null, linger: 0, stop: 500ms, sync: 10m}
checkpoint: {dir: ckpt, every: 60s, keep: 3}
malloc: tcmalloc
transport: grpc
backend: ssh
hosts: hostfile
ssh: {python: ~/venv/bin/python, args: -p 22, address: {Node1: eth1}, copy: true, workdir: /w}
slurm: {srun: [--mem=0], sbatch: --time=5 -p big, address: 10.0.0.0/8}
max_restarts: 5
"""


def test_defaults(load, tmp_path):
    spec = load("jobs: {worker: 2, ps: 1}")
    assert (spec.name, spec.workdir, spec.wait_for) == ("c", tmp_path, ())
    assert spec.tasks == ["worker:0", "worker:1", "ps:0"]
    assert spec.timeouts == Timeouts(start=120, run=None, linger=5, stop=10, sync=600)
    assert spec.jobs["ps"] == Job(1, None, {}, False, 0, "auto", None, "auto", True, None)
    assert spec.notices == ()


def test_resolved_spec_loads_back_from_data_and_from_json(load):
    spec = load(EVERY_KEY)
    assert spec_from_dict(spec.to_data()) == spec
    assert load(json.dumps(spec.to_data(), indent="\t")) == spec


@pytest.mark.parametrize(
    ("jobs", "expected"),
    [
        ({"ps": RUNS, "worker": RUNS}, ("worker",)),
        ({"chief": RUNS, "worker": RUNS}, ("chief", "worker")),
        ({"chief": RUNS, "worker": RUNS, "ps": 1, "evaluator": RUNS}, ("chief", "evaluator")),
        ({"chief": RUNS, "worker": RUNS, "ps": 0}, ("chief", "worker")),
        ({"chief": 1, "worker": RUNS, "ps": 1}, ("worker",)),
    ],
)
def test_default_wait_for(jobs, expected):
    assert spec_from_dict({"jobs": jobs}).wait_for == expected


def test_a_job_without_replicas_leaves_the_cluster_and_wait_for():
    jobs = {"worker": RUNS, "evaluator": {**RUNS, "replicas": 0}}
    spec = spec_from_dict({"jobs": jobs, "wait_for": ["Worker", "evaluator"]})
    assert (list(spec.jobs), spec.wait_for) == (["worker"], ("worker",))


def test_which_jobs_get_a_server():
    jobs = {"chief": 1, "evaluator": 1, "worker": RUNS, "Actor": 1, "ps": {"server": False}}
    spec = spec_from_dict({"jobs": jobs})
    assert [name for name, job in spec.jobs.items() if job.server] == ["Actor"]


def test_workdir_is_relative_to_the_file(tmp_path):
    (tmp_path / "configs").mkdir()
    path = tmp_path / "configs" / "c.yaml"
    path.write_text("workdir: ..\njobs: {ps: 1}")
    assert load_spec(path).workdir == tmp_path


@pytest.mark.parametrize(
    ("stem", "name"),
    [("my run (2)", "my-run-2"), ("..x", "x"), ("!!", "cluster"), ("größe", "größe")],
)
def test_an_odd_file_name_is_made_safe(tmp_path, stem, name):
    path = tmp_path / f"{stem}.yaml"
    path.write_text("jobs: {ps: 1}")
    assert load_spec(path).name == name


def test_python_values_become_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sub").mkdir()
    job = {"command": ("python", Path("t.py"), 3, 0.5), "env": {"N": 1, "P": Path("/a")}}
    spec = spec_from_dict({"workdir": Path("sub"), "jobs": {"Worker": job}}, name="mine")
    assert (spec.name, spec.workdir) == ("mine", tmp_path / "sub")
    assert spec.jobs["worker"].command == ("python", "t.py", "3", "0.5")
    assert spec.jobs["worker"].env == {"N": "1", "P": "/a"}


def test_schema_accepts_what_users_write_and_what_check_prints(load):
    schema = json_schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    documents = [yaml.safe_load(EVERY_KEY), load(EVERY_KEY).to_data()]
    for path in CONFIGS:
        documents += [yaml.safe_load(path.read_text()), load_spec(path).to_data()]
    assert CONFIGS
    assert [error.message for doc in documents for error in validator.iter_errors(doc)] == []


@pytest.mark.parametrize(
    "text",
    [
        "jobs: {}",
        "jobs: {ps: -1}",
        "jobs: {a-b: 1}",
        "jobs: {ps: {replica: 1}}",
        "jobs: {ps: {ports: [0]}}",
        "{jobs: {ps: 1}, timeouts: {run: soon}}",
    ],
)
def test_schema_refuses(text):
    assert not jsonschema.Draft202012Validator(json_schema()).is_valid(yaml.safe_load(text))


def test_heavy_libraries_are_imported_late_or_never():
    code = """
import sys, tfcluster.spec
print("pydantic" in sys.modules)
tfcluster.spec.spec_from_dict({"jobs": {"ps": 1}})
print(sorted({"tensorflow", "numpy", "rich"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n[]\n"
