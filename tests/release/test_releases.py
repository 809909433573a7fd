"""Today's code opens all that each release stored, and offers all that it offered."""

import dataclasses
import shutil

import numpy as np
import pytest
from release import interface, samples
from release.compatibility import command_changes, data_changes, name_changes

import tfcluster
from tfcluster import bench
from tfcluster.spec import load_spec, spec_from_dict


def test_specs_mean_what_they_meant(release, pinned):
    assert list(data_changes(pinned("specs"), samples.resolved_specs(release))) == []


def test_what_check_printed_is_still_the_same_spec(release, pinned):
    printed = samples.replaced(pinned("specs"), samples.FOLDER, str(release.resolve()))
    for name, each in printed.items():
        assert spec_from_dict(each["resolved"]) == load_spec(release / "specs" / name)


def restore(task, folder, names):
    import tensorflow as tf

    task.restore(folder / "ckpt-1")
    first = int(task.variable("step").read())
    task.restore(folder)
    stored = sorted(tf.train.load_checkpoint(str(folder)).get_variable_to_shape_map())
    assert stored == sorted(names)  # or reading one would wait for it to be created
    values = samples.read_variables(task, names)
    model = samples.model(np.zeros(6))
    task.share(model).leave()
    weights = np.concatenate([each.numpy().ravel() for each in model]).tolist()
    return first, values, weights, task.save(folder, keep=2)


@pytest.mark.tfcluster(**samples.CLUSTER)
def test_a_checkpoint_is_restored_whole_and_continued(release, pinned, tf_cluster, tmp_path):
    folder = shutil.copytree(release / "checkpoint", tmp_path / "checkpoint")
    ((first, values, weights, prefix),) = tf_cluster.run(restore, folder, [*pinned("checkpoint")])
    assert values == pinned("checkpoint")
    assert (first, weights) == (1, [0, 1, 2, 3, 4, 5])
    assert prefix == str(folder / "ckpt-3/variables")
    assert sorted(path.name for path in folder.iterdir()) == ["checkpoint", "ckpt-2", "ckpt-3"]


def test_a_benchmark_result_is_loaded_whole(release, pinned, capsys):
    stored, result = pinned("benchmark"), bench.load(release / "benchmark.json")
    rows = [dataclasses.asdict(row) for row in result.rows]
    loaded = {**dataclasses.asdict(result), "format": stored["format"]}
    assert list(data_changes({**stored, "rows": {}}, {**loaded, "rows": {}})) == []
    assert [c for pair in zip(stored["rows"], rows, strict=True) for c in data_changes(*pair)] == []
    changes = bench.compare(release / "benchmark.json", result).changes
    assert [change.ratio for change in changes] == [1] * len(rows)
    bench.show(result)
    assert "push" in capsys.readouterr().out


@pytest.mark.parametrize("status", samples.RUNS)
def test_the_same_run_gets_the_same_summary(pinned, status, tmp_path):
    old, new = pinned(f"summary-{status}"), samples.summary(status, tmp_path)
    assert list(data_changes(old, new, varying=["seconds", "pid", "peak_memory_bytes"])) == []


@pytest.mark.parametrize(
    ("status", "ending"), [("succeeded", "succeeded"), ("failed", "failed because of worker:0")]
)
def test_a_stored_summary_explains_the_last_run(release, status, ending, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / ".tfcluster/runs/ended-20260102-030405"
    folder.mkdir(parents=True)
    shutil.copy(release / f"summary-{status}.json", folder / "summary.json")
    with pytest.raises(tfcluster.TFClusterError, match=f"Its last run here {ending}: "):
        tfcluster.connect("ended")


@pytest.mark.tfcluster(**samples.CLUSTER)
def test_status_has_every_key(pinned, tf_cluster):
    varying = ["pid", "seconds", "cluster", "address", "cpu_percent", "memory_bytes", "held_bytes"]
    assert list(data_changes(pinned("status"), samples.status(tf_cluster), varying)) == []


@pytest.mark.slow
def test_doctor_has_every_check_and_key(pinned):
    old, new = (
        {**report, "findings": {each["check"]: each for each in report["findings"]}}
        for report in (pinned("doctor"), samples.doctor())
    )
    assert list(data_changes(old, new)) == []


@pytest.mark.tfcluster(**samples.CLUSTER)
def test_every_name_is_offered(pinned, tf_cluster):
    assert list(name_changes(pinned("names"), interface.names(tf_cluster))) == []


def test_every_command_and_flag_is_offered(pinned):
    assert list(command_changes(pinned("commands"), interface.commands())) == []


def test_the_pytest_plugin_is_offered(pinned):
    assert list(data_changes(pinned("pytest"), interface.pytest_plugin())) == []
