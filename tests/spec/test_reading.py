"""A spec as people really save and type it gives the same result as a clean one."""

import json

import pytest

CLEAN = """\
env:
  CITY: Zürich
jobs:
  ps: 1
  worker:
    replicas: 2
    command: python train.py
    preload: true
"""


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_encodings(load, mark, newline, encoding):
    assert load((mark + CLEAN.replace("\n", newline)).encode(encoding)) == load(CLEAN)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("ps:", "PS:"),
        ("worker:", "Worker:"),
        ("replicas: 2", 'Replicas: "2"'),
        ("replicas: 2", "replicas: 2.0"),
        ("replicas: 2", "replicas:\t2\t# tabs\n\t"),
        ("ps: 1", "ps: {replicas: 1, env: , ports: AUTO, threads: Auto}"),
        ("true", "Yes"),
        ("python train.py", "[python, train.py]"),
        ("python train.py", "|\n      python \\\n      train.py"),
        ("python train.py", ">\n      python\n        train.py"),
        ("env:", "---\nenv:"),
        ("true", "true\n---"),
    ],
)
def test_spellings(load, clean, typed):
    assert load(CLEAN.replace(clean, typed)) == load(CLEAN)


def test_a_legacy_encoding_matters_only_outside_comments(load, refusal):
    assert load("jobs: {ps: 1} # é".encode("cp1252")).tasks == ["ps:0"]
    assert refusal(CLEAN.encode("cp1252")).startswith("c.yaml:2: env.CITY has bytes that are not")


@pytest.mark.parametrize(
    "text", ["010", "1.10", "no", "12:30", "0x1F", "1e3", "1_000", "null", "~", "2024-01-02", "="]
)
def test_env_and_command_keep_what_was_typed(load, text):
    spec = load(f"env:\n  A: {text}\n  on:\njobs:\n  w:\n    command:\n    - x\n    - {text}")
    assert spec.env == {"A": text, "on": ""}
    assert spec.jobs["w"].command == ("x", text)


def test_env_names_keep_their_case_and_may_replace_tf_config(load):
    env = {"http_proxy": "a", "HTTP_PROXY": "\U0001f600", "TF_CONFIG": "{}"}
    assert load(json.dumps({"env": env, "jobs": {"ps": 1}})).env == env


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("090", 90),
        ("90s", 90),
        ("1m30s", 90),
        ("1 min 30 sec", 90),
        ("1.5M", 90),
        ("250ms", 0.25),
        ("1d2h", 93600),
    ],
)
def test_durations(load, text, seconds):
    assert load(f"jobs: {{ps: 1}}\ntimeouts: {{run: {text}}}").timeouts.run == seconds


def test_own_keys_beat_merged_ones_and_the_first_merge_beats_the_second(load):
    spec = load("""
        x-a: &a {replicas: 3, threads: 1}
        x-b: &b {<<: *a, threads: 2, restarts: 5}
        jobs:
          ps: *b
          worker: {Replicas: 2, <<: [*a, *b]}
    """)
    numbers = [(job.replicas, job.threads, job.restarts) for job in spec.jobs.values()]
    assert numbers == [(3, 2, 5), (2, 1, 5)]
