"""What a normal exit would have removed is removed however a task ends, and nothing else is."""

import os
import signal
import subprocess
import sys
import tempfile

import pytest
from waiting import until

from tfcluster.system.leftovers import folder_for, remove_leftovers

MAKE_FILES = """
    import atexit, multiprocessing.util, pathlib, shutil, tempfile

    file, folder = tempfile.NamedTemporaryFile(), tempfile.TemporaryDirectory()
    os.makedirs(f"{folder.name}/read-only/full")
    os.symlink(os.getcwd(), f"{folder.name}/link")
    os.chmod(f"{folder.name}/read-only", 0o500)
    atexit.register(shutil.rmtree, tempfile.mkdtemp())
    multiprocessing.util.get_temp_dir()

    tempfile.mkdtemp(prefix="kept")
    tempfile.NamedTemporaryFile(prefix="kept", delete=False)
    atexit.register(os.unlink, tempfile.mkstemp(prefix="kept")[1])
    atexit.unregister(os.unlink)
    # Only the name is wanted of these.
    with tempfile.NamedTemporaryFile(prefix="kept") as left: pass
    with tempfile.TemporaryDirectory(prefix="kept") as cleaned: pass
    (closed := tempfile.NamedTemporaryFile(prefix="kept")).close()
    dropped = tempfile.TemporaryDirectory(prefix="kept").name
    for name in (left.name, cleaned, closed.name, dropped):
        pathlib.Path(name).write_text("results")
    pathlib.Path("running").touch()
    atexit.register(os.remove, os.path.abspath("running"))
    os.mkdir(chosen := os.path.join(tempfile.gettempdir(), "kept for the next attempt"))
    atexit.register(shutil.rmtree, chosen)
    print("made")
    signal.pause()
"""


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


@pytest.mark.parametrize("end", ["stopped", "task", "launcher", "agent", "both"])
def test_only_temporary_files_go_with_a_task(run_spec, script, scratch, tmp_path, end):
    run = run_spec({"worker": {"command": script(MAKE_FILES)}}, environ={"TMPDIR": str(scratch)})
    run.expect("made")
    watchdog, agent = run.agents()
    victims = {"task": agent.children(), "agent": [agent], "both": [watchdog, agent]}
    for process in victims.get(end, ()):
        process.suspend()  # or the first one's death would have the second clean up
    for process in victims.get(end, ()):
        process.kill()
    if end not in victims:
        run.process.send_signal(signal.SIGTERM if end == "stopped" else signal.SIGKILL)
    until(lambda: not run.processes())
    assert [path.name[:4] for path in scratch.iterdir()] == ["kept"] * 8
    assert (tmp_path / "running").exists()


def test_autographs_files_go_with_a_resident_task(tf_cluster_factory, scratch):
    def trace(task):
        import sys

        import tensorflow as tf

        # In the spec's env, these would cost the test a fork server of its own.
        tempfile.tempdir, sys.dont_write_bytecode = str(scratch), False

        @tf.function
        def step(x):
            return x + 1

        step(1)

    with tf_cluster_factory(worker=2) as cluster:
        cluster.run(trace, on="worker:0")
        of_the_first = set(scratch.rglob("*.py*"))
        cluster.run(trace, on="worker:1")
        of_the_second = set(scratch.rglob("*.py*")) - of_the_first
        assert of_the_first
        assert of_the_second
        cluster["worker:0"].restart()
        assert set(scratch.rglob("*.py*")) == of_the_second
    assert list(scratch.iterdir()) == []


def test_a_scripts_own_modules_still_come_first(tf_cluster_factory, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/random.py").write_text("print('my own')")
    (tmp_path / "code/train.py").write_text("import random")
    with tf_cluster_factory(
        worker={"command": "python code/train.py"}, workdir=tmp_path
    ) as cluster:
        cluster.wait()
    assert cluster["worker:0"].logs() == "my own\n"


def test_without_a_temporary_folder_there_is_no_list(monkeypatch):
    def none_is_usable():
        raise FileNotFoundError("No usable temporary directory found")

    monkeypatch.setattr(tempfile, "gettempdir", none_is_usable)
    remove_leftovers("token")
    assert folder_for("token") == ""


@pytest.fixture
def listed(monkeypatch, tmp_path):
    """A folder with a file in it, which is on the list of the agent "token"."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "listed/inner").mkdir(parents=True)
    (tmp_path / "listed/inner/file").touch()
    os.mkdir(folder_for("token"))
    os.symlink(tmp_path / "listed", f"{folder_for('token')}/worker:0.1")
    return tmp_path / "listed"


def test_what_there_is_no_time_for_is_removed_later(listed, tmp_path):
    remove_leftovers("token", seconds=-1)
    assert listed.exists()
    remove_leftovers("token")
    assert list(tmp_path.iterdir()) == []


def test_another_users_list_is_not_obeyed(listed, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    remove_leftovers("token")
    assert listed.exists()


def test_data_that_is_still_mounted_in_a_temporary_folder_is_spared(listed, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/precious").touch()
    # The mount is in a namespace of its own, so it ends with the command.
    mount = ["unshare", "--mount", "sh", "-c", 'mount --bind data listed/inner && exec "$@"', "sh"]
    if subprocess.run([*mount, "true"], cwd=tmp_path).returncode:
        pytest.skip("needs the right to mount")
    code = "from tfcluster.system.leftovers import remove_leftovers; remove_leftovers('token')"
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    subprocess.run([*mount, sys.executable, "-c", code], cwd=tmp_path, env=env, check=True)
    assert not os.path.exists(folder_for("token")), "the list was not worked through"
    assert (tmp_path / "data/precious").exists()
