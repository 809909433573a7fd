import sys

import pytest

SUITE = """
import os, subprocess, time, psutil, pytest

BARE = {"server": False}  # its fork server finds an empty TensorFlow
seen = []

@pytest.mark.tfcluster(ps=BARE, worker=BARE)
@pytest.mark.parametrize("round", [0, 1])
def test_fresh_and_warm(tf_cluster, round):
    seen.append(tf_cluster.run(lambda task: (os.getpid(), os.getppid()), on="ps")[0])
    assert len({pid for pid, _ in seen}) == len(seen)
    assert len({parent for _, parent in seen}) == 1

@pytest.mark.tfcluster(worker=BARE)
def test_assertion(tf_cluster):
    def check(task):
        print("a clue from the task")
        found = [1, 2, 3]
        assert found == [1, 2, 4]

    tf_cluster.run(check)

@pytest.mark.tfcluster(worker=BARE)
def test_leak_in_a_task(tf_cluster):
    tf_cluster.run(lambda task: subprocess.Popen(["sleep", "601"]).pid)

@pytest.mark.tfcluster(worker=BARE)
def test_leak_in_the_test(tf_cluster):
    seen.append(subprocess.Popen(["sleep", "602"]))

def test_tidy_up():
    seen[-1].kill()
    seen[-1].wait()

@pytest.mark.tfcluster(worker={"replica": 1})
def test_bad_marker(tf_cluster):
    pass

def test_leak_in_a_cluster_of_its_own(tf_cluster_factory):
    with tf_cluster_factory(worker=BARE) as cluster:
        cluster.run(lambda task: subprocess.Popen(["sleep", "603"]).pid)

@pytest.mark.tfcluster(ps=BARE, timeouts={"stop": 1})
def test_unnoticed_crash(tf_cluster):
    os.kill(tf_cluster["ps:0"].pid, 9)
    while not tf_cluster.closed:
        time.sleep(0.01)

@pytest.mark.tfcluster(worker=BARE)
def test_skip(tf_cluster):
    tf_cluster.run(lambda task: pytest.importorskip("no_such_module"))

@pytest.fixture(scope="module")
def wide(tf_cluster_factory):
    return tf_cluster_factory(ps=BARE)  # never closed

def test_wide_passes(wide):
    wide.run(lambda task: print("from an earlier", "test"), on="ps")

def test_wide_fails(wide):
    wide.run(lambda task: print("from this", "test"), on="ps")
    assert False
"""


def test_a_suite_that_uses_the_plugin(program, tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty/tensorflow.py").touch()
    env = {"PYTHONPATH": str(tmp_path / "empty")}
    run = program(sys.executable, "-m", "pytest", "--strict-markers", env=env)
    screen = run.finish(1, 200).screen
    assert "5 failed, 5 passed, 1 skipped, 2 errors" in screen
    assert "ps:0 was killed by SIGKILL" in screen
    assert ": sleep 603" in screen
    assert "assert [1, 2, 3] == [1, 2, 4]" in screen
    assert "At index 2 diff: 3 != 4" in screen
    assert " Captured log of worker:0 " in screen
    assert "-\na clue from the task\n" in screen
    assert "FAILED test_suite.py::test_leak_in_a_task" in screen
    assert "ERROR test_suite.py::test_leak_in_the_test" in screen
    assert ": sleep 601" in screen
    assert ": sleep 602" in screen
    assert 'Did you mean "replicas"?' in screen
    assert "from this test" in screen
    assert "from an earlier test" not in screen


def test_a_suite_that_does_not_use_it_loads_almost_nothing(program, tmp_path):
    (tmp_path / "test_suite.py").write_text(
        "import sys\n"
        "def test_it():\n"
        "    ours = sorted(name for name in sys.modules if name.startswith('tfcluster'))\n"
        "    assert ours == ['tfcluster', 'tfcluster.errors', 'tfcluster.pytest_plugin']\n"
    )
    assert "1 passed" in program(sys.executable, "-m", "pytest").finish().screen


@pytest.mark.tfcluster(timeouts={"stop": 1})
def test_a_marker_with_only_settings_keeps_the_default_jobs(tf_cluster):
    assert {task.name for task in tf_cluster} == {"ps:0", "worker:0", "worker:1"}
    assert tf_cluster.spec.timeouts.stop == 1
