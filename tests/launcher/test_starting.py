import ctypes.util
import json
import os
import signal
import socket

import pytest
from effort import scaled
from programs import TFCLUSTER

from tfcluster.agent.environment.variables import usable_cores
from tfcluster.errors import LaunchError, SpecError

PRINT_ENV = "print(json.dumps(dict(os.environ)))"
SERVE = """
    config = json.loads(os.environ["TF_CONFIG"])
    address = config["cluster"][config["task"]["type"]][config["task"]["index"]]
    port = int(address.split(":")[1])
    server = socket.create_server(("", port))
"""


def environments(cluster, *tasks):
    return [json.loads(cluster[task].logs()) for task in tasks]


def free_port():
    with socket.create_server(("", 0)) as server:
        return server.getsockname()[1]


def test_each_task_gets_its_identity_and_safe_defaults(run_here, script):
    job = {"command": script(PRINT_ENV)}
    hostile = {
        "TF_CONFIG": '{"cluster": {"worker": ["stale:1"]}}',
        "TFCLUSTER_ATTEMPT": "7",
        "TF_GRPC_REUSE_PORT": "1",
        "http_proxy": "http://127.0.0.1:1",
        "grpc_proxy": "http://127.0.0.1:1",
        "CUDA_VISIBLE_DEVICES": "3",
    }
    jobs = {"ps": job, "worker": {**job, "replicas": 2}, "evaluator": {**job, "gpus": 0}}
    cluster = run_here(jobs, environ=hostile, wait_for=[*jobs])
    ps, worker, evaluator = environments(cluster, "ps:0", "worker:1", "evaluator:0")
    config = json.loads(worker["TF_CONFIG"])
    assert config["task"] == {"type": "worker", "index": 1}
    assert list(config["cluster"]) == ["ps", "worker"]
    assert list(json.loads(evaluator["TF_CONFIG"])["cluster"]) == ["ps", "worker", "evaluator"]
    assert (worker["TFCLUSTER_TASK"], worker["TFCLUSTER_ATTEMPT"]) == ("worker:1", "0")
    assert (worker["grpc_proxy"], worker["http_proxy"]) == ("", hostile["http_proxy"])
    assert "TF_GRPC_REUSE_PORT" not in worker
    assert [env["CUDA_VISIBLE_DEVICES"] for env in (ps, worker, evaluator)] == ["", "3", ""]
    assert worker["TF_NUM_INTRAOP_THREADS"] == str(max(1, usable_cores() // 4))


def test_a_lone_task_gets_every_core(run_here, script):
    (env,) = environments(run_here({"worker": {"command": script(PRINT_ENV)}}), "worker:0")
    assert env["TF_NUM_INTRAOP_THREADS"] == env["OMP_NUM_THREADS"] == str(usable_cores())


def test_env_wins_over_our_defaults_and_arrives_as_typed(program, script, tmp_path):
    (tmp_path / "a.yaml").write_text(f"""
        env: {{A: 010, B: 1.10, C: no, D: 12:30, PYTHONPATH: lib, OMP_NUM_THREADS: 5}}
        jobs:
          ps: {{command: {script(PRINT_ENV)}, threads: 3, env: {{CUDA_VISIBLE_DEVICES: 1, A: 011}}}}
        wait_for: [ps]
    """)
    env = json.loads(program(*TFCLUSTER, "run", "a.yaml").finish().log("ps:0"))
    assert [env[name] for name in "ABCD"] == ["011", "1.10", "no", "12:30"]
    assert (env["CUDA_VISIBLE_DEVICES"], env["PYTHONPATH"]) == ("1", "lib")
    assert (env["OMP_NUM_THREADS"], env["TF_NUM_INTRAOP_THREADS"]) == ("5", "3")


def test_the_users_own_sitecustomize_still_runs(run_here, script, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/sitecustomize.py").write_text("MINE = 7")
    command = script("import sitecustomize; print(sitecustomize.MINE, 'boot' in str(sys.path))")
    cluster = run_here({"worker": {"command": command}}, env={"PYTHONPATH": "lib"})
    assert cluster["worker:0"].logs() == "7 False\n"


def test_placeholders_are_filled_and_no_shell_runs(run_here):
    words = ["{job}/{index}", "{address}", "{worker_hosts}", "{other}", "$HOME;*"]
    cluster = run_here({"worker": {"replicas": 2, "command": ["echo", *words]}})
    who, address, hosts, *rest = cluster["worker:1"].logs().split()
    assert (who, hosts.split(",")[1], rest) == ("worker/1", address, words[3:])


def test_modules_in_the_working_folder_do_not_shadow_the_agents(program, tmp_path):
    (tmp_path / "portpicker.py").write_text("raise SystemExit('shadowed')")
    run = program(*TFCLUSTER, "run", "--", "echo", "fine").finish()
    assert run.lines_of("worker:0") == ["fine"]


def test_a_missing_program_is_named_and_nothing_starts(run_spec, script, tmp_path):
    jobs = {"chief": {"command": script("open('started', 'w')")}, "worker": {"command": "no-such"}}
    screen = run_spec(jobs).finish(2).screen
    assert 'worker:0 cannot run "no-such"' in screen
    assert "it is not on the PATH" in screen
    assert not (tmp_path / "started").exists()
    assert not (tmp_path / ".tfcluster").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("./missing.sh", "there is no file"),
        ("./script.py", "it is not executable"),
        ("script.py", 'Write "python script.py"'),
    ],
)
def test_a_path_that_cannot_be_run_is_explained(run_here, script, command, message):
    script("")
    with pytest.raises(SpecError, match=f'worker:0 cannot run "{command}".*{message}'):
        run_here({"worker": {"command": command}})


def test_a_file_that_is_no_program_fails_its_task(run_spec, tmp_path):
    (tmp_path / "data").write_bytes(b"\0\1")
    (tmp_path / "data").chmod(0o755)
    screen = run_spec({"worker": {"command": "./data"}}).finish(126).screen
    assert "worker:0 could not start: [Errno 8] Exec format error" in screen


def test_launches_at_once_never_share_a_port(program, script, tmp_path):
    command = script(SERVE + "    print('port', port); signal.pause()")
    args = ["run", "--workers", "4", "--", *command.split()]
    runs = [program(*TFCLUSTER, *args) for _ in range(scaled(3, 8))]
    assert len({port for run in runs for port in run.expect(r"port (\d+)", 4)}) == 4 * len(runs)
    for run in runs:
        run.process.terminate()
        run.finish(143)
    assert len(list(tmp_path.glob(".tfcluster/runs/*/summary.json"))) == len(runs)


def test_a_port_is_held_while_its_task_does_not_use_it(run_spec, run_here):
    run = run_spec({"worker": {"command": ["sh", "-c", "echo {address}; exec sleep 600"]}})
    port = int(run.expect(r"127.0.0.1:(\d+)")[0])
    with socket.socket() as rival, pytest.raises(OSError, match="in use"):
        rival.bind(("127.0.0.1", port))
    with pytest.raises(LaunchError, match=f"ps:0 cannot have port {port}"):
        run_here({"ps": {"ports": [port]}})
    run.process.send_signal(signal.SIGTERM)
    run.finish(143)
    with socket.socket() as successor:
        successor.bind(("127.0.0.1", port))


def test_a_busy_pinned_port_fails_before_anything_starts(run_spec, script, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        job = {
            "replicas": 2,
            "command": script("open('started', 'w')"),
            "ports": [free_port(), port],
        }
        screen = run_spec({"worker": job}).finish(1).screen
    assert f"worker:1 cannot have port {port}: it is in use by process {os.getpid()}" in screen
    assert not (tmp_path / "started").exists()


def test_a_pinned_port_can_be_used_again_at_once(run_here, script):
    leave_time_wait = """
    client = socket.create_connection(("127.0.0.1", port))
    server.accept()[0].close()
    client.recv(1)
    print("port", port)
    """
    port = free_port()
    jobs = {"worker": {"command": script(SERVE + leave_time_wait), "ports": [port]}}
    for _ in range(2):
        assert run_here(jobs)["worker:0"].logs() == f"port {port}\n"


def test_a_low_limit_on_open_files_is_raised_or_named(run_spec, tmp_path):
    jobs = {"worker": {"replicas": 70, "command": "true"}}
    assert "Warning" not in run_spec(jobs, prefix=["prlimit", "--nofile=64:"]).finish().screen
    assert len(list(tmp_path.glob(".tfcluster/runs/*/logs/*"))) == 70
    assert "Raise `ulimit -n`" in run_spec(jobs, prefix=["prlimit", "--nofile=64"]).finish(1).screen


@pytest.mark.parametrize("limit", [6, 8, 11])
def test_too_few_open_files_to_begin_with_are_named(run_spec, limit):
    run = run_spec({"worker": {"command": "true"}}, prefix=["prlimit", f"--nofile={limit}"])
    assert "`ulimit -n`" in run.finish(1).screen
    assert "Traceback" not in run.screen


@pytest.mark.parametrize(
    ("malloc", "inherited", "tuned"),
    [("auto", {}, True), ("system", {}, False), ("auto", {"MALLOC_ARENA_MAX": "2"}, False)],
)
def test_malloc_is_tuned_unless_the_user_has_chosen(run_here, script, malloc, inherited, tuned):
    cluster = run_here({"worker": {"command": script(PRINT_ENV)}}, malloc=malloc, environ=inherited)
    (env,) = environments(cluster, "worker:0")
    assert ("mmap_threshold" in env.get("GLIBC_TUNABLES", "")) == tuned


def test_tcmalloc_is_preloaded_or_its_absence_is_named(run_here):
    jobs = {"worker": {"command": "grep -c tcmalloc /proc/self/maps"}}
    if ctypes.util.find_library("tcmalloc_minimal"):
        assert int(run_here(jobs, malloc="tcmalloc")["worker:0"].logs()) > 0
    else:
        with pytest.raises(SpecError, match="libtcmalloc-minimal4"):
            run_here(jobs, malloc="tcmalloc")
