"""The comparisons notice what would break a user, and let additions pass."""

import pytest
from release.compatibility import accepts_old_calls, command_changes, data_changes, name_changes
from release.samples import unused_keys


@pytest.mark.parametrize(
    ("old", "new", "compatible"),
    [
        ("(a, b=1)", "(a, b=1, c=None, *, d=2)", True),
        ("(a, *, b=1)", "(a=0, b=1)", True),
        ("(a, b=1)", "(a)", False),
        ("(a, b=1)", "(a, c=1)", False),
        ("(a, b=1)", "(a, b=2)", False),
        ("(a, b=1)", "(a, b)", False),
        ("(a=1, b=1)", "(b=1, a=1)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a)", "(a, /)", False),
        ("(a)", "(a, *, b)", False),
        ("(a, *args)", "(a, b=1, *args)", False),
        ("(a, **more)", "(a)", False),
        ("()", "", False),
    ],
)
def test_signatures(old, new, compatible):
    assert accepts_old_calls(old, new) == compatible


def test_names():
    home = "tfcluster.errors.PeerLost"
    now = {"E": {"home": home, "members": {"task": ""}}}
    assert list(name_changes({"E": {"home": "tfcluster.PeerLost"}}, now)) == []
    was = {"home": "tfcluster.lost.PeerLost", "bases": ["builtins.OSError"], "members": {"x": ""}}
    assert list(name_changes({"E": was, "F": {}}, now)) == [
        "E is no longer at tfcluster.lost.PeerLost",
        "E is no longer a builtins.OSError",
        "E.x is gone",
        "F is gone",
    ]


@pytest.mark.parametrize(
    ("options", "compatible"),
    [
        ({"--to": {"choices": ["a", "b", "c"], "default": "a"}, "--new": {}}, True),
        ({"--to": {"choices": ["a"], "default": "a"}}, False),
        ({"--to": {"choices": ["a", "b"], "default": "b"}}, False),
        ({"--to": {"default": "a"}, "--new": {"required": True}}, False),
        ({}, False),
    ],
)
def test_flags(options, compatible):
    def command(options):
        return {"c": {"takes_dashes": False, "arguments": [], "options": options}}

    old = command({"--to": {"choices": ["a", "b"], "default": "a"}})
    assert (not list(command_changes(old, command(options)))) == compatible


def test_data():
    old = {"a": {"b": 1, "pid": 2}}
    assert list(data_changes(old, {"a": {"b": 1, "pid": 3, "c": 4}}, ["pid"])) == []
    assert len(list(data_changes(old, {"a": {"b": 2, "pid": "2"}}, ["pid"]))) == 2
    assert list(data_changes(old, {"a": {"pid": 2}})) == [".a.b is gone"]


def test_a_key_that_no_spec_uses_is_noticed(tmp_path):
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs/a.yaml").write_text("jobs: {ps: 1, worker: {gpus: 1}}\nssh: {copy: true}")
    unused = set(unused_keys(tmp_path))
    assert {"jobs.*.kubernetes.resources.limits", "kubernetes.launcher.pod", "ssh.args"} <= unused
    assert not {"jobs", "jobs.*.gpus", "ssh.copy"} & unused
