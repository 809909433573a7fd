import re
import sys

import pytest
from programs import ROOT, TFCLUSTER
from waiting import until

TRAINING = ["digits", "one_script", "multi_worker", "between_graph"]
TRAINING += ["keras_sync", "keras_async", "embedding"]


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


@pytest.mark.parametrize("name", TRAINING)
def test_training_reaches_95_percent(program, name):
    run = run_config(program, name).finish(seconds=200)
    (accuracy,) = re.findall(r"held-out accuracy: (\S+)", run.screen)
    assert float(accuracy) >= 0.95
    assert run.summary["status"] == "succeeded"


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
    assert float(re.search(r"held-out accuracy: (\S+)", after)[1]) >= 0.95


def test_barrier_rounds(program):
    run = run_config(program, "barrier_rounds").finish()
    for index in range(4):
        assert run.lines_of(f"worker:{index}") == [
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
