import json
import re
import sys

import pytest
from effort import scaled
from programs import ROOT, TFCLUSTER
from waiting import until

from tfcluster.launcher.output.lines import readable_lines
from tfcluster.spec import load_spec

# These show tasks that import TensorFlow by themselves. The first is `make demo`.
FROM_THE_COMMAND_LINE = scaled(["digits"], ["digits", "multi_worker"])
FROM_A_WARM_FORK_SERVER = ["one_script", "between_graph", "keras_sync", "keras_async", "embedding"]
FROM_A_WARM_FORK_SERVER += ["multi_worker"]


@pytest.fixture
def launch_config(tf_cluster_factory, tmp_path):
    """Runs a config to its end without a new import of TensorFlow, and returns the cluster."""

    def launch(name):
        spec = load_spec(ROOT / f"configs/{name}.yaml").to_data()
        for job in spec["jobs"].values():
            job["preload"] = bool(job["command"])
        with tf_cluster_factory(spec, run_dir=tmp_path) as cluster:
            cluster.wait(200)
        assert json.loads((tmp_path / "summary.json").read_text())["status"] == "succeeded"
        return cluster

    return launch


def accuracy_in(text):
    (accuracy,) = re.findall(r"held-out accuracy: (\S+)", text)
    return float(accuracy)


def run_config(program, name, *more):
    return program(
        *TFCLUSTER, "run", ROOT / f"configs/{name}.yaml", "--set", "timeouts.linger=0", *more
    )


def test_every_example_and_config_is_run_here():
    here = (ROOT / "tests/examples/test_examples.py").read_text()
    files = [*ROOT.glob("configs/*"), *ROOT.glob("examples/*.py")]
    used = "".join(path.read_text() for path in files)
    assert [
        p.name
        for p in files
        if p.stem not in here and not re.search(f"(import| python) {p.stem}", used)
    ] == []


@pytest.mark.parametrize("name", FROM_THE_COMMAND_LINE)
def test_training_reaches_95_percent(program, name):
    run = run_config(program, name).finish(seconds=200)
    assert accuracy_in(run.screen) >= 0.95
    assert run.summary["status"] == "succeeded"


@pytest.mark.parametrize("name", FROM_A_WARM_FORK_SERVER)
def test_preloaded_training_reaches_95_percent(launch_config, name):
    assert accuracy_in("".join(task.logs() for task in launch_config(name))) >= 0.95


def test_custom_loop_survives_sigkill_of_a_ps(program, tmp_path):
    saves = ["--set", f"checkpoint.dir={tmp_path / 'ckpt'}", "--set", "checkpoint.every=0.3"]
    run = run_config(program, "custom_loop", *saves)
    run.expect("epoch 8 done")
    saved = set(tmp_path.glob("ckpt/ckpt-*"))
    until(lambda: len(set(tmp_path.glob("ckpt/ckpt-*")) - saved) >= 2)
    run.server_of("ps:1").kill()
    before, _, after = run.finish(seconds=200).screen.partition("Restarting the cluster (1 of 2)")
    assert "ps:1 was killed by SIGKILL" in before
    assert 8 <= int(re.search(r"epoch (\d+) done", after.partition("Resumed from")[2])[1]) - 1 < 20
    assert accuracy_in(after) >= 0.95


def test_barrier_rounds(launch_config):
    cluster = launch_config("barrier_rounds")
    for index in range(4):
        assert readable_lines(cluster[f"worker:{index}"].logs()) == [
            f"round {r}: local value {4 * r}" for r in range(5)
        ]


def test_torn_copy(program):
    screen = program(sys.executable, ROOT / "examples/torn_copy.py").finish(seconds=200).screen
    assert int(re.search(r"plain TensorFlow: (\d+) of 100", screen)[1]) > 0
    assert "tfcluster: 0 of 100 copies were torn" in screen


def test_launch_cluster(program):
    screen = program(sys.executable, ROOT / "examples/launch_cluster.py").finish().screen
    assert "squares: [array([1, 9], dtype=int32), array([ 4, 16], dtype=int32)]" in screen
    assert "attempts: [0, 1]" in screen


def test_the_test_file_passes_under_xdist_in_a_project_of_its_own(program, tmp_path):
    (tmp_path / "test_mine.py").write_text((ROOT / "examples/test_with_cluster.py").read_text())
    assert "3 passed" in program(sys.executable, "-m", "pytest", "-n", "2").finish().screen
