"""`tfcluster check` reads what follows `--` as `run` does."""

import json

import pytest
from click.testing import CliRunner

from tfcluster.cli import program

SPEC = "jobs: {worker: {command: python t.py}}"
TFJOB = """\
kind: TFJob
spec: {tfReplicaSpecs: {Worker: {template: {spec: {containers: [{name: tensorflow, args: [-v]}]}}}}}
"""


@pytest.mark.parametrize(
    ("text", "words", "command"),
    [
        (TFJOB, "c.yaml -- python train.py --json", "python train.py --json -v"),
        (SPEC, "c.yaml -- --epochs 3", "python t.py --epochs 3"),
        (SPEC, "-- c.yaml", "python t.py"),
    ],
)
def test_what_follows_the_dashes(text, words, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text(text)
    result = CliRunner().invoke(program, ["check", "--json", *words.split()])
    assert result.exit_code == 0, result.output
    assert json.loads(result.output)["jobs"]["worker"]["command"] == command.split()


def test_a_command_needs_a_spec():
    result = CliRunner().invoke(program, ["check", "--", "python", "train.py"])
    assert result.exit_code == 2
    assert "Give a spec before any --" in result.output
