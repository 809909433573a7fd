"""The task that a spec's `checkpoint` adds: it resumes, and saves on a period and at the end."""

import os
import signal

import numpy as np
import pytest
from checkpoints.contents import VALUES, load, one
from waiting import until

import tfcluster


def count(task, step=1):
    return int(task.variable("count", 0).fetch_add(step))


def test_a_cluster_saves_at_its_end_and_resumes_on_any_number_of_ps_before_a_variable_is_seen(
    tf_cluster_factory, tmp_path
):
    folder = "lr[0.1]"  # which is no glob pattern
    settings = {"worker": 1, "workdir": tmp_path, "checkpoint": {"dir": folder, "keep": 2}}
    with tf_cluster_factory(ps=2, **settings) as cluster:
        one(cluster, lambda task: task.variable("table", VALUES["table"]).name)
        assert one(cluster, count) == 0
    for runs_before, ps in [(1, 0), (2, 3)]:
        with tf_cluster_factory(ps=ps, **settings) as cluster:
            assert one(cluster, count) == runs_before
            table = one(cluster, lambda task: task.variable("table").read())
            np.testing.assert_equal(table, VALUES["table"])
    assert sorted(os.listdir(tmp_path / folder)) == ["checkpoint", "ckpt-2", "ckpt-3"]
    (tmp_path / folder / "ckpt-3/variables.index").write_text("junk")
    with pytest.raises(tfcluster.TaskFailed, match="ckpt-3 is damaged"):
        tf_cluster_factory(**settings)


def test_a_killed_ps_loses_only_what_came_after_the_last_period(tf_cluster_factory, tmp_path):
    with tf_cluster_factory(
        ps=1, worker=1, restarts=1, checkpoint={"dir": tmp_path, "every": 0.2}
    ) as cluster:
        one(cluster, count, 5)
        saved = set(tmp_path.glob("ckpt-*"))
        until(lambda: len(set(tmp_path.glob("ckpt-*")) - saved) >= 2)
        worker = cluster["worker:0"].pid
        os.kill(cluster["ps:0"].pid, signal.SIGKILL)
        until(lambda: cluster["worker:0"].pid != worker)
        assert one(cluster, lambda task: (task.attempt, count(task))) == (1, 5)


@pytest.mark.tfcluster(worker={"server": False})
def test_term_saves_after_the_workers_have_had_their_grace(run_spec, script, tf_cluster, tmp_path):
    command = script("""
        import tfcluster
        last = tfcluster.current_task().variable("last", 0)
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), last.assign(9), os._exit(0)))
        print("up")
        signal.pause()
    """)
    run = run_spec({"worker": {"command": command, "preload": True}}, checkpoint={"dir": "ckpt"})
    run.expect(r"\| up")
    run.process.terminate()
    assert "Saved " in run.finish(143).screen
    assert one(tf_cluster, load, tmp_path / "ckpt") == {"last": 9}


def test_a_run_whose_last_save_fails_has_failed(tf_cluster_factory, tmp_path):
    cluster = tf_cluster_factory(worker=1, checkpoint={"dir": tmp_path / "ckpt"})
    with pytest.raises(tfcluster.TaskFailed, match="could not save to"), cluster:  # noqa: PT012
        one(cluster, count)
        (tmp_path / "ckpt").rmdir()
        (tmp_path / "ckpt").touch()


def test_a_deleted_variable_is_not_resumed_and_the_last_save_needs_no_grace(
    tf_cluster_factory, tmp_path
):
    settings = {"worker": 1, "checkpoint": {"dir": tmp_path}, "timeouts": {"stop": 0}}
    with tf_cluster_factory(**settings) as cluster:
        one(cluster, lambda task: (count(task), task.save(tmp_path)))
        one(cluster, lambda task: task.variable("count").delete())
    with tf_cluster_factory(**settings) as cluster:
        assert one(cluster, lambda task: task.variables()) == []
