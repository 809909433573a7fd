"""Whatever a reader is given, the only failure is an error of ours that a person can read."""

import json
import time
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from spec import damage
from spec.damage import HOSTFILE, SPEC, TF_CONFIG, TFJOB, changed, check_spec, outcome

from tfcluster.errors import SpecError
from tfcluster.spec import place_tasks, spec_from_dict
from tfcluster.task.identity import read_tf_config

fuzz = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
KEYS = [".".join(map(str, path)) for path in damage.paths(SPEC)] + ["checkpoint.dir"]
SMALL = "jobs: {ps: 1, worker: {command: a}}"


def saved(text):
    return text.encode(errors="surrogatepass")


def place_by(hostfile):
    Path("hosts").write_bytes(saved(hostfile))
    return place_tasks(spec_from_dict({"jobs": {"w": 3}, "backend": "ssh", "hosts": "hosts"}))


def test_the_samples_are_sound_before_the_damage(load):
    check_spec(spec_from_dict(SPEC))
    check_spec(load(json.dumps(TFJOB)))
    assert list(place_by(HOSTFILE).values()) == ["a", "a", "me@b"]
    assert read_tf_config(json.dumps(TF_CONFIG)).job == "ps"


@settings(fuzz, max_examples=100)
@given(damage.with_a_wrong_value(SPEC))
@example(changed(SPEC, ("hosts",), "a" * 5000))
@example(changed(SPEC, ("hosts",), "a\nb"))
@example(changed(SPEC, ("env", "A"), b"bytes"))
@example(changed(SPEC, ("kubernetes", "pod", "priority"), float("inf")))
def test_a_spec_from_python(data):
    check_spec(outcome(spec_from_dict, data))


@fuzz
@given(damage.with_a_slip(yaml.safe_dump(SPEC)) | damage.with_a_slip(yaml.safe_dump(TFJOB)))
def test_the_text_of_a_spec_or_a_tfjob(load, text):
    check_spec(outcome(load, saved(text)))


@fuzz
@given(damage.with_a_wrong_value(TFJOB))
def test_the_values_of_a_tfjob(load, data):
    check_spec(outcome(load, json.dumps(data)))


@settings(fuzz, max_examples=150)
@given(st.sampled_from(KEYS) | damage.texts, damage.texts, st.lists(damage.texts, max_size=1))
@example("jobs.a\nb.replicas", "9" * 5000, [])
@example("restarts", "1", ["\0"])
def test_overrides_and_more_arguments(load, key, value, more):
    check_spec(outcome(load, SMALL, overrides=[f"{key}={value}"], extra_args=more))


@fuzz
@given(damage.with_a_slip(HOSTFILE))
def test_a_hostfile(load, text):
    for host in (outcome(place_by, text) or {}).values():
        assert not host.startswith("-")
        assert all(each.isalnum() or each in "_.:+%@-" for each in host)


@settings(fuzz, max_examples=150)
@given(
    damage.with_a_wrong_value(TF_CONFIG).map(json.dumps) | damage.with_a_slip(json.dumps(TF_CONFIG))
)
@example("[" * 100_000)
def test_a_tf_config(text):
    if me := outcome(read_tf_config, text):
        assert 0 <= int(me.cluster[me.job][me.index].rpartition(":")[2]) <= 65535


@pytest.mark.parametrize(
    ("cluster", "problem"),
    [
        ({"ps": ["a:1"], "my-job": ["b:1"]}, "'my-job' cannot name a job"),
        ({"ps": ["a:1", "b"]}, "ps:1 has 'b', which is no host:port"),
        ({"ps": ["grpc://a:1"]}, "no host:port"),
        ({"ps": ["a:1, b:1"]}, "no host:port"),
        ({"ps": ["a:65536"]}, "no host:port"),
    ],
)
def test_a_cluster_that_tensorflow_would_not_take_is_refused_first(cluster, problem):
    with pytest.raises(SpecError, match=problem):
        read_tf_config(json.dumps({**TF_CONFIG, "cluster": cluster}))


def test_long_runs_of_one_character_take_no_quadratic_time(load):
    started = time.process_time()
    outcome(place_by, "a" + " " * 200_000 + "b")
    cpu = ("kubernetes", "resources", "limits", "cpu")
    outcome(spec_from_dict, changed(SPEC, cpu, "9" * 200_000 + "x"))
    outcome(load, json.dumps(TFJOB).replace("$(A)", "$(" * 100_000))
    assert time.process_time() - started < 5
