import ctypes.util
import json
import os
import signal
import socket

import pytest
from programs import TFCLUSTER

from tfcluster.agent.environment.variables import usable_cores

PRINT_ENV = "print(json.dumps(dict(os.environ)))"
SERVE = """
    config = json.loads(os.environ["TF_CONFIG"])
    address = config["cluster"][config["task"]["type"]][config["task"]["index"]]
    port = int(address.split(":")[1])
    server = socket.create_server(("", port))
"""


def environments(run, *tasks):
    return [json.loads(run.log(task)) for task in tasks]


def free_port():
    with socket.create_server(("", 0)) as server:
        return server.getsockname()[1]


def test_each_task_gets_its_identity_and_safe_defaults(run_spec, script):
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
    run = run_spec(jobs, environ=hostile).finish()
    ps, worker, evaluator = environments(run, "ps:0", "worker:1", "evaluator:0")
    config = json.loads(worker["TF_CONFIG"])
    assert config["task"] == {"type": "worker", "index": 1}
    assert list(config["cluster"]) == ["ps", "worker"]
    assert list(json.loads(evaluator["TF_CONFIG"])["cluster"]) == ["ps", "worker", "evaluator"]
    assert (worker["TFCLUSTER_TASK"], worker["TFCLUSTER_ATTEMPT"]) == ("worker:1", "0")
    assert (worker["grpc_proxy"], worker["http_proxy"]) == ("", hostile["http_proxy"])
    assert "TF_GRPC_REUSE_PORT" not in worker
    assert [env["CUDA_VISIBLE_DEVICES"] for env in (ps, worker, evaluator)] == ["", "3", ""]
    assert worker["TF_NUM_INTRAOP_THREADS"] == str(max(1, usable_cores() // 4))


def test_a_lone_task_gets_every_core(run_spec, script):
    (env,) = environments(run_spec({"worker": {"command": script(PRINT_ENV)}}).finish(), "worker:0")
    assert env["TF_NUM_INTRAOP_THREADS"] == env["OMP_NUM_THREADS"] == str(usable_cores())


def test_env_wins_over_our_defaults_and_arrives_as_typed(program, script, tmp_path):
    (tmp_path / "a.yaml").write_text(f"""
        env: {{A: 010, B: 1.10, C: no, D: 12:30, PYTHONPATH: lib, OMP_NUM_THREADS: 5}}
        jobs:
          ps: {{command: {script(PRINT_ENV)}, threads: 3, env: {{CUDA_VISIBLE_DEVICES: 1, A: 011}}}}
        wait_for: [ps]
    """)
    (env,) = environments(program(*TFCLUSTER, "run", "a.yaml").finish(), "ps:0")
    assert [env[name] for name in "ABCD"] == ["011", "1.10", "no", "12:30"]
    assert (env["CUDA_VISIBLE_DEVICES"], env["PYTHONPATH"]) == ("1", "lib")
    assert (env["OMP_NUM_THREADS"], env["TF_NUM_INTRAOP_THREADS"]) == ("5", "3")


def test_the_users_own_sitecustomize_still_runs(run_spec, script, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/sitecustomize.py").write_text("MINE = 7")
    command = script("import sitecustomize; print(sitecustomize.MINE, 'boot' in str(sys.path))")
    run = run_spec({"worker": {"command": command}}, env={"PYTHONPATH": "lib"}).finish()
    assert run.lines_of("worker:0") == ["7 False"]


def test_placeholders_are_filled_and_no_shell_runs(run_spec):
    words = ["{job}/{index}", "{address}", "{worker_hosts}", "{other}", "$HOME;*"]
    run = run_spec({"worker": {"replicas": 2, "command": ["echo", *words]}}).finish()
    who, address, hosts, *rest = run.lines_of("worker:1")[0].split()
    assert (who, hosts.split(",")[1], rest) == ("worker/1", address, words[3:])


def test_modules_in_the_working_folder_do_not_shadow_the_agents(program, tmp_path):
    (tmp_path / "portpicker.py").write_text("raise SystemExit('shadowed')")
    run = program(*TFCLUSTER, "run", "--", "echo", "fine").finish()
    assert run.lines_of("worker:0") == ["fine"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("no-such-program", "it is not on the PATH"),
        ("./missing.sh", "there is no file"),
        ("./script.py", "it is not executable"),
        ("script.py", 'Write "python script.py"'),
    ],
)
def test_a_missing_program_is_named_and_nothing_starts(
    run_spec, script, tmp_path, command, message
):
    jobs = {"chief": {"command": script("open('started', 'w')")}, "worker": {"command": command}}
    screen = run_spec(jobs).finish(2).screen
    assert f'worker:0 cannot run "{command}"' in screen
    assert message in screen
    assert not (tmp_path / "started").exists()
    assert not (tmp_path / ".tfcluster").exists()


def test_a_file_that_is_no_program_fails_its_task(run_spec, tmp_path):
    (tmp_path / "data").write_bytes(b"\0\1")
    (tmp_path / "data").chmod(0o755)
    screen = run_spec({"worker": {"command": "./data"}}).finish(126).screen
    assert "worker:0 could not start: [Errno 8] Exec format error" in screen


def test_eight_launches_at_once_never_share_a_port(run_spec, program, script, tmp_path):
    command = script(SERVE + "    print('port', port); signal.pause()")
    args = ["run", "--workers", "4", "--", *command.split()]
    runs = [program(*TFCLUSTER, *args) for _ in range(8)]
    assert len({port for run in runs for port in run.expect(r"port (\d+)", 4)}) == 32
    for run in runs:
        run.process.terminate()
        run.finish(143)
    assert len(list(tmp_path.glob(".tfcluster/runs/*/summary.json"))) == 8


def test_a_port_is_held_while_its_task_does_not_use_it(run_spec):
    run = run_spec({"worker": {"command": ["sh", "-c", "echo {address}; exec sleep 600"]}})
    port = int(run.expect(r"127.0.0.1:(\d+)")[0])
    with socket.socket() as rival, pytest.raises(OSError, match="in use"):
        rival.bind(("127.0.0.1", port))
    rival_run = run_spec({"ps": {"ports": [port]}}).finish(1)
    assert f"ps:0 cannot have port {port}" in rival_run.screen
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


def test_a_pinned_port_can_be_used_again_at_once(run_spec, script):
    leave_time_wait = """
    client = socket.create_connection(("127.0.0.1", port))
    server.accept()[0].close()
    client.recv(1)
    print("port", port)
    """
    port = free_port()
    jobs = {"worker": {"command": script(SERVE + leave_time_wait), "ports": [port]}}
    for _ in range(2):
        assert run_spec(jobs).finish().lines_of("worker:0") == [f"port {port}"]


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
def test_malloc_is_tuned_unless_the_user_has_chosen(run_spec, script, malloc, inherited, tuned):
    run = run_spec({"worker": {"command": script(PRINT_ENV)}}, malloc=malloc, environ=inherited)
    (env,) = environments(run.finish(), "worker:0")
    assert ("mmap_threshold" in env.get("GLIBC_TUNABLES", "")) == tuned


def test_tcmalloc_is_preloaded_or_its_absence_is_named(run_spec):
    run = run_spec({"worker": {"command": "grep -c tcmalloc /proc/self/maps"}}, malloc="tcmalloc")
    if ctypes.util.find_library("tcmalloc_minimal"):
        assert int(run.finish().lines_of("worker:0")[0]) > 0
    else:
        assert "libtcmalloc-minimal4" in run.finish(2).screen
