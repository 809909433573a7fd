"""What a task is started with: its arguments and its TF_CONFIG."""

import json
import subprocess

import pytest

from tfcluster.spec import (
    PythonCommand,
    fill_command,
    parse_python_command,
    spec_from_dict,
    tf_config,
)

ADDRESSES = {"ps": ["a:1"], "worker": ["b:1", "b:2"], "evaluator": ["c:1"], "my_job": ["{job}:1"]}


@pytest.mark.parametrize(
    "text",
    [
        "a  'b c' \"d e\" f\\ g ''",
        "a '&&' \"|\" \\; --x=A=1 b#c",
        "a \\\n  b 'c\\\nd' \"e\\\nf\"",
        'a "\\$HOME \\\\$ \\" \\n" \'\\$\' "it\'s"',
    ],
)
def test_a_string_splits_as_in_a_shell(text):
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\0' {text}"], text=True)
    command = spec_from_dict({"jobs": {"w": {"command": text}}}).jobs["w"].command
    assert list(command) == words.split("\0")[:-1]


@pytest.mark.parametrize(
    ("word", "filled"),
    [
        ("{job}:{index}@{address}", "worker:1@b:2"),
        ("--w={worker_hosts};{PS_hosts}", "--w=b:1,b:2;a:1"),
        ("{my_job_hosts}", "{job}:1"),
        ("{chief_hosts}", ""),
        ('{"a": {index}} {} {x} {no_hosts} { job }', '{"a": 1} {} {x} {no_hosts} { job }'),
    ],
)
def test_placeholders(word, filled):
    assert fill_command(["python", word], "worker:1", ADDRESSES) == ["python", filled]


def test_the_evaluator_is_listed_only_in_its_own_tf_config():
    worker = json.loads(tf_config("worker:1", ADDRESSES))
    assert worker["task"] == {"type": "worker", "index": 1}
    assert list(worker["cluster"]) == ["ps", "worker", "my_job"]
    assert json.loads(tf_config("evaluator:0", ADDRESSES))["cluster"] == ADDRESSES


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("python t.py -m x", ("script", "t.py", ("-m", "x"), ())),
        ("python3 -u -W error -m a.b -c", ("module", "a.b", ("-c",), ("-u", "-W", "error"))),
        ("python -OOXdev -ucpass x", ("code", "pass", ("x",), ("-O", "-O", "-X", "dev", "-u"))),
        ("python -- -t.py", ("script", "-t.py", (), ())),
    ],
)
def test_python_commands(line, expected):
    assert parse_python_command(line.split()) == PythonCommand(*expected)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("", "does not start"),
        ("/usr/bin/python t.py", "does not start"),
        ("python -u", "names no script"),
        ("python -m", "nothing follows -m"),
        ("python -", "runs no script"),
        ("python --version t.py", "runs no script"),
    ],
)
def test_what_is_no_python_command(line, reason):
    with pytest.raises(ValueError, match=reason):
        parse_python_command(line.split())
