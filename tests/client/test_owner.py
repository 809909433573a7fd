"""What the launching program may do, and what it is left with."""

import asyncio
import concurrent.futures
import gc
import json
import signal
import threading

import psutil
import pytest
from effort import scaled
from waiting import until

import tfcluster

QUICK = {"command": "true"}
LASTING = "{'command': 'sleep 600'}"


@pytest.fixture
def idle_worker(tmp_path):
    """A resident job that needs no TensorFlow, and whose fork server finds an empty one."""
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty/tensorflow.py").touch()
    return {"server": False, "env": {"PYTHONPATH": str(tmp_path / "empty")}}


def test_importing_the_package_is_light(run_python):
    code = "import tfcluster; tfcluster.launch, tfcluster.current_task"
    assert (
        run_python(f"{code}; print({{'tensorflow', 'numpy'}} & {{*sys.modules}})").finish().screen
        == "set()\n"
    )


def test_a_spec_is_a_path_a_dict_or_keywords(tmp_path):
    data = {"jobs": {"worker": {"replicas": 2, **QUICK}}, "timeouts": {"stop": 1}}
    (tmp_path / "cluster.yaml").write_text(json.dumps({**data, "workdir": str(tmp_path)}))
    keywords = {**data["jobs"], "timeouts": data["timeouts"], "workdir": tmp_path}
    specs = []
    for args, kwargs in [
        ([tmp_path / "cluster.yaml"], {}),
        ([{**data, "workdir": tmp_path}], {}),
        ([], keywords),
    ]:
        with tfcluster.launch(*args, **kwargs) as cluster:
            cluster.wait()
            specs.append(cluster.spec)
    assert specs[0] == specs[1] == specs[2]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([], {}, "Give a spec"),
        ([{"jobs": {"ps": 1}}], {"worker": 1}, "not both"),
        ([], {"workers": 2}, "Did you mean worker="),
        ([], {"chief": 2}, "chief"),
        ([], {"worker": {"command": "no-such-program"}}, "worker:0 cannot run"),
    ],
)
def test_a_launch_that_fails_leaves_nothing(args, kwargs, message):
    before = psutil.Process().children(), threading.active_count(), psutil.Process().num_fds()
    with pytest.raises(tfcluster.SpecError, match=message):
        tfcluster.launch(*args, **kwargs)
    assert (
        psutil.Process().children(),
        threading.active_count(),
        psutil.Process().num_fds(),
    ) == before


def test_output_is_echoed_and_files_are_written_only_on_request(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with tfcluster.launch(worker={"command": "echo hello"}) as cluster:
        cluster.wait()
    assert capsys.readouterr().out == "worker:0 | hello\n"
    assert (cluster["worker:0"].logs(), list(tmp_path.iterdir())) == ("hello\n", [])
    with tfcluster.launch(worker={"command": "echo hello"}, run_dir="out", echo=False) as cluster:
        cluster.wait()
    assert capsys.readouterr().out == ""
    assert (
        cluster["worker:0"].logs() == (tmp_path / "out/logs/worker-0.log").read_text() == "hello\n"
    )
    assert json.loads((tmp_path / "out/summary.json").read_text())["status"] == "succeeded"


def test_resident_tasks_outlive_the_commands_until_the_cluster_is_closed(tf_cluster_factory):
    with tf_cluster_factory(ps=1, worker=QUICK) as cluster:
        cluster.wait()
        assert cluster.run(lambda task: task.name, on="ps") == ["ps:0"]
    cluster.close()
    with pytest.raises(tfcluster.LaunchError, match="has been closed"):
        cluster.run(lambda task: None, on="ps")


def test_clusters_work_at_once_from_threads_and_an_event_loop_without_signal_handlers(idle_worker):
    def handlers():
        return [signal.getsignal(number) for number in signal.valid_signals()]

    both_up = threading.Barrier(2, timeout=120)

    async def use():
        with tfcluster.launch(worker=idle_worker) as cluster:
            both_up.wait()
            assert handlers() == before
            (call,) = cluster.submit(lambda task: task.cluster_spec)
            return cluster.cluster_spec, await asyncio.wrap_future(call)

    before = handlers()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        other = pool.submit(asyncio.run, use())
        first, second = asyncio.new_event_loop().run_until_complete(use()), other.result()
    assert first[0] == first[1] != second[0] == second[1]


@pytest.mark.parametrize("ending", ["pass", "os._exit(0)", "os.kill(os.getpid(), 9)"])
def test_an_unclosed_cluster_ends_with_its_owner_even_if_that_has_forked(run_python, ending):
    owner = run_python(f"""
        import tfcluster
        cluster = tfcluster.launch(worker={LASTING})
        if os.fork() == 0:
            sys.exit()  # which runs the exit handlers, and must not end the cluster
        os.wait()
        os.kill(cluster["worker:0"].pid, 0)
        if (fork := os.fork()) == 0:
            signal.pause()
        print("fork", fork, flush=True)
        {ending}
    """)
    fork = int(owner.expect(r"fork (\d+)")[0])
    until(lambda: [process.pid for process in owner.processes()] == [fork])


def test_ctrl_c_during_a_launch_leaves_nothing(run_python, tmp_path):
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow/tensorflow.py").write_text(
        f"open({str(tmp_path / 'in')!r}, 'w'); import time; time.sleep(600)"
    )
    owner = run_python("""
        import psutil, tfcluster
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            tfcluster.launch(ps=1, env={"PYTHONPATH": "slow"})
        except KeyboardInterrupt:
            print("left", psutil.Process().children())
    """)
    until((tmp_path / "in").exists)
    owner.process.send_signal(signal.SIGINT)
    assert owner.finish().screen == "left []\n"


def test_many_launches_leak_nothing(tf_cluster_factory):
    def resources():
        gc.collect()
        me = psutil.Process()
        agents = [p for p in me.children(recursive=True) if "tfcluster.agent" in p.cmdline()]
        return (
            me.num_fds(),
            threading.active_count(),
            len(me.children(recursive=True)),
            [p.num_fds() for p in agents],
        )

    def cycle(number):
        launch, job = (
            (tfcluster.launch, QUICK)
            if number % 4 == 0
            else (tf_cluster_factory, {"server": False})
        )
        with launch(worker=job) as cluster:
            return cluster.wait() if job is QUICK else cluster.run(lambda task: None)

    cycle(1)
    before = resources()
    for number in range(scaled(8, 200)):
        cycle(number)
    assert resources() == before


def test_a_failure_that_no_call_raised_comes_out_of_the_with_block():
    cluster = tfcluster.launch(worker={"command": "false"}, echo=False)
    with pytest.raises(tfcluster.TaskFailed, match="worker:0 exited with code 1"), cluster:
        until(lambda: cluster.closed)


@pytest.mark.tfcluster(ps=1)
def test_files_kept_in_a_task_are_closed_and_its_term_handler_runs(tf_cluster, tmp_path):
    def keep(task):
        task.state["file"] = file = (tmp_path / "kept").open("w")
        file.write("buffered")
        signal.signal(signal.SIGTERM, lambda *_: task.state["file"].write(", saved"))

    tf_cluster.run(keep, on="ps")
    tf_cluster.close()
    assert (tmp_path / "kept").read_text() == "buffered, saved"


def test_a_module_may_launch_while_it_is_imported(run_python, tmp_path, idle_worker):
    (tmp_path / "experiment.py").write_text(
        "import os, tfcluster\n"
        "assert 'TFCLUSTER_TASK' not in os.environ\n"
        "def name(task): return task.name\n"
        f"with tfcluster.launch(worker={idle_worker}) as cluster: print(cluster.run(name))\n"
    )
    assert run_python("import experiment").finish().screen == "['worker:0']\n"
