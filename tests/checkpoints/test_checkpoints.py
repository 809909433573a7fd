import json
import os
import resource
import signal
import time

import numpy as np
import pytest
from waiting import until

import tfcluster

VALUES = {
    "step": np.int64(7),
    "flags/a b:0": np.array([True, False]),
    "empty": np.zeros((0, 3), np.float16),
    "table": np.arange(600_000, dtype=np.float32).reshape(1000, 600),
    "é": np.array([1 + 2j]),
}


def create(task):
    for name, value in VALUES.items():
        task.variable(name, value)
    task.variable("brain", [1.5], dtype="bfloat16")


def read_all(task):
    return {name: task.variable(name).read() for name in VALUES}


def load(task, folder):
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(folder))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def refusal(task, method, *args):
    with pytest.raises(tfcluster.CheckpointError) as caught:
        getattr(task, method)(*args)
    return str(caught.value)


def one(cluster, function, *args):
    return cluster.run(function, *args, on="worker:0", timeout=120)[0]


def test_a_checkpoint_is_tensorflows_and_restores_onto_any_number_of_ps(
    tf_cluster_factory, tmp_path
):
    def save_in_two_files(task):
        from tfcluster.checkpoints import batching

        batching.BATCH_BYTES = 1000
        return task.save(tmp_path / "a b")

    with tf_cluster_factory(ps=2, worker=1) as cluster:
        one(cluster, create)
        assert one(cluster, save_in_two_files) == str(tmp_path / "a b/ckpt-1/variables")
        found = one(cluster, load, tmp_path / "a b")
    assert found.pop("brain").astype(float) == [1.5]
    np.testing.assert_equal(found, VALUES)
    assert json.loads((tmp_path / "a b/ckpt-1/tfcluster.json").read_text()) == {"format": 1}
    for ps in (0, 3):
        with tf_cluster_factory(ps=ps, worker=1) as cluster:
            one(cluster, lambda task: task.variable("step", 0).name)
            one(cluster, lambda task: task.restore(tmp_path / "a b"))
            np.testing.assert_equal(one(cluster, read_all), VALUES)


@pytest.mark.tfcluster(ps=2, worker=2)
def test_a_snapshot_is_of_one_instant_across_variables_and_servers(tf_cluster, tmp_path):
    sizes = {"first": 1, "second": 1, "split": 50_000, "bulky": 300_000, "last": 1}

    def write(task):
        chain = [task.variable(name, shape=size, dtype="int32") for name, size in sizes.items()]
        while not (tmp_path / "stop").exists():
            for variable in chain:
                variable.assign_add(1)

    def save_often(task):
        until(lambda: task.variable("last").read().any())
        return [
            [np.unique(saved[name]).tolist() for name in sizes]
            for saved in (load(task, task.save(tmp_path / "ckpt", keep=2)) for _ in range(40))
        ]

    (writer,) = tf_cluster.submit(write, on="worker:1")
    snapshots = np.squeeze(one(tf_cluster, save_often), 2)
    (tmp_path / "stop").touch()
    writer.result(60)
    assert (np.diff(snapshots) <= 0).all()
    assert (snapshots[:, 0] - snapshots[:, -1] <= 1).all()
    assert snapshots[-1, 0] > snapshots[0, 0]
    assert sorted(os.listdir(tmp_path / "ckpt")) == ["checkpoint", "ckpt-39", "ckpt-40"]


def test_a_full_disk_or_a_kill_during_a_save_harms_nothing(tf_cluster, tmp_path):
    def on_a_full_disk(task):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
        try:
            return refusal(task, "save", tmp_path, 1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    def stall_in_a_save(task):
        from tfcluster.checkpoints import folder

        folder._flush = lambda path: time.sleep(600)
        task.save(tmp_path, keep=1)

    one(tf_cluster, create)
    one(tf_cluster, lambda task: (task.save(tmp_path), task.variable("step").assign(8)))
    assert f"could not save to {tmp_path}: " in (text := one(tf_cluster, on_a_full_disk))
    assert "File too large" in text
    assert sorted(os.listdir(tmp_path)) == ["checkpoint", "ckpt-1"]
    tf_cluster.submit(stall_in_a_save, on="worker:1")
    until((tmp_path / ".unfinished/checkpoint").exists)
    tf_cluster["worker:1"].kill()
    assert one(tf_cluster, load, tmp_path)["step"] == 7
    one(tf_cluster, lambda task: task.save(tmp_path, keep=1))
    assert sorted(os.listdir(tmp_path)) == ["checkpoint", "ckpt-2"]
    assert one(tf_cluster, load, tmp_path)["step"] == 8


def test_a_damaged_or_unfitting_checkpoint_is_refused_and_nothing_is_loaded(
    tf_cluster_factory, tmp_path
):
    def flip(data):
        return data[:-100] + bytes([data[-100] ^ 1]) + data[-99:]

    with tf_cluster_factory(ps=1, worker=1) as cluster:
        assert "found no checkpoint" in one(cluster, refusal, "restore", tmp_path)
        one(cluster, create)
        one(cluster, lambda task: (task.save(tmp_path), task.variable("step").assign(8)))
        for path in sorted((tmp_path / "ckpt-1").iterdir()):
            good = path.read_bytes()
            for bad in [
                None,
                b"",
                good[: len(good) // 2],
                *([flip(good)] if len(good) > 100 else []),
            ]:
                path.unlink() if bad is None else path.write_bytes(bad)
                assert f"{tmp_path / 'ckpt-1'} is damaged" in one(
                    cluster, refusal, "restore", tmp_path
                )
                path.write_bytes(good)
        assert one(cluster, read_all)["step"] == 8
    with tf_cluster_factory(ps=1, worker=1) as cluster:
        one(cluster, lambda task: [task.variable(name, 0).name for name in ("step", "table")])
        text = one(cluster, refusal, "restore", tmp_path / "ckpt-1/variables")
        assert '"table" is int64 (), but float32 (1000, 600)' in text
        assert one(cluster, lambda task: task.variable("step").read()) == 0
        (tmp_path / "ckpt-1/tfcluster.json").write_text('{"format": 2}')
        assert "Upgrade tfcluster" in one(cluster, refusal, "restore", tmp_path)


def count(task, step=1):
    return int(task.variable("count", 0).fetch_add(step))


def test_a_cluster_saves_at_its_end_and_resumes_before_anyone_sees_a_variable(
    tf_cluster_factory, tmp_path
):
    settings = {"worker": 1, "workdir": tmp_path, "checkpoint": {"dir": "ckpt", "keep": 2}}
    for number in range(3):
        with tf_cluster_factory(ps=number, **settings) as cluster:
            assert one(cluster, count) == number
    assert sorted(os.listdir(tmp_path / "ckpt")) == ["checkpoint", "ckpt-2", "ckpt-3"]
    (tmp_path / "ckpt/ckpt-3/variables.index").write_text("junk")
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


@pytest.mark.tfcluster(ps=2, worker=3)
def test_a_save_is_of_one_instant_while_variables_come_and_go(tf_cluster, tmp_path):
    def churn(task):
        """At any instant it has the variables from `low` or the next to `high` or the next."""
        low, high = (task.variable(f"{task.index} {end}", 0) for end in ("low", "high"))
        made = [task.variable(f"{task.index}/0", 0)]
        while not (tmp_path / "stop").exists():
            number = int(high.read()) + 1
            size, dtype = (40_000 if number % 5 == 0 else 1), ["int32", "float64"][number // 9 % 2]
            made.append(task.variable(f"{task.index}/{number}", number, shape=size, dtype=dtype))
            high.assign(number)
            if len(made) > 3:
                made.pop(0).delete()
                low.assign_add(1)

    def save_often(task):
        until(lambda: all(task.variable(f"{index} high").read() for index in (1, 2)))
        return [load(task, task.save(tmp_path / "ckpt", keep=1)) for _ in range(20)]

    writers = tf_cluster.submit(churn, on=["worker:1", "worker:2"])
    snapshots = one(tf_cluster, save_often)
    (tmp_path / "stop").touch()
    assert [writer.result(60) for writer in writers] == [None, None]
    assert snapshots[-1]["1 low"] > snapshots[0]["1 low"]
    for saved in snapshots:
        for index in "12":
            numbers = sorted(int(name[2:]) for name in saved if name.startswith(f"{index}/"))
            assert numbers[0] - saved[f"{index} low"] in (0, 1)
            assert numbers[-1] - saved[f"{index} high"] in (0, 1)
            assert numbers == list(range(numbers[0], numbers[-1] + 1))
            assert all((saved[f"{index}/{number}"] == number).all() for number in numbers)


def test_no_value_of_a_gather_under_way_is_taken_for_a_variable(tf_cluster, tmp_path):
    # As 4 bytes, the length of this arrival begins with '{"', like a JSON document.
    value = "x" * (0x227B - 16 - 2)

    def save_during_the_gather(task):
        from tfcluster.sync.rpc import graph

        servers = task._state()._open().servers

        def arrivals():
            return [], [graph.HashTable("barrier arrivals").export()[1]]

        def look(line):
            return list(servers.home.run(line, (arrivals,))[0])

        (arrival,) = until(lambda: servers.call(servers.home, look, servers.deadline()))
        assert arrival.startswith(b'{"')
        task.variable("step", 3)
        return task.variables(), load(task, task.save(tmp_path)), task.gather("g", 0, via="server")

    tf_cluster.submit(lambda task: task.gather("g", value, via="server"), on="worker:1")
    assert one(tf_cluster, save_during_the_gather) == (["step"], {"step": 3}, [0, value])


def test_many_variables_take_few_steps_to_restore_and_save(tf_cluster_factory, tmp_path):
    values = {f"v/{n}": np.full([(), (2,), (0, 3)][n % 3], n, "fi"[n % 2]) for n in range(1500)}

    def round_trip(task):
        import tensorflow as tf

        from tfcluster.sync.rpc.link import ServerLink

        (tmp_path / "in").mkdir()
        (tmp_path / "in/tfcluster.json").write_text('{"format": 1}')
        tf.raw_ops.SaveV2(
            prefix=str(tmp_path / "in/variables"),
            tensor_names=[*values],
            shape_and_slices=[""] * len(values),
            tensors=[*values.values()],
        )
        steps, run = [], ServerLink.run
        ServerLink.run = lambda *arguments: steps.append(1) or run(*arguments)
        task.restore(tmp_path / "in")
        return load(task, task.save(tmp_path / "out")), len(steps)

    with tf_cluster_factory(ps=2, worker=1) as cluster:
        saved, steps = one(cluster, round_trip)
        assert one(cluster, lambda task: task.variable("v/1498").read().tolist()) == [1498] * 2
    np.testing.assert_equal(saved, values)
    assert steps < 250


def test_a_deleted_variable_is_not_resumed_and_the_last_save_needs_no_grace(
    tf_cluster_factory, tmp_path
):
    settings = {"worker": 1, "checkpoint": {"dir": tmp_path}, "timeouts": {"stop": 0}}
    with tf_cluster_factory(**settings) as cluster:
        one(cluster, lambda task: (count(task), task.save(tmp_path)))
        one(cluster, lambda task: task.variable("count").delete())
    with tf_cluster_factory(**settings) as cluster:
        assert one(cluster, lambda task: task.variables()) == []
