import signal
import sys
import time

import psutil
import pytest
from effort import scaled
from waiting import until

# Leaves a child that ignores TERM, one in a session of its own, and a daemon with no environment.
SPAWN_CHILDREN = """
    stubborn = "import os, signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)"
    stubborn += r"; os.write(1, b'pid %d\\n' % os.getpid()); signal.pause()"
    subprocess.Popen([sys.executable, "-Sc", stubborn])
    subprocess.Popen([sys.executable, "-Sc", stubborn], start_new_session=True)
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            os.execve(sys.executable, [sys.executable, "-Sc", stubborn], {})
        os._exit(0)
    while not os.path.exists("go"):
        time.sleep(0.01)
    sys.exit(int(open("go").read()))
"""
IGNORES_TERM = "signal.signal(signal.SIGTERM, signal.SIG_IGN); print('up'); signal.pause()"


def gone(processes):
    return not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes)


@pytest.fixture
def with_children(run_spec, script, program):
    """A running cluster with the worst of descendants, and those. A bystander must outlive it."""
    bystander = program(sys.executable, "-c", "import signal; signal.pause()")
    jobs = {"worker": {"replicas": 2, "command": script(SPAWN_CHILDREN)}}
    run = run_spec(jobs, timeouts={"stop": 0.3})
    children = [psutil.Process(int(pid)) for pid in run.expect(r"pid (\d+)\n", 6)]
    yield run, children
    assert bystander.process.poll() is None
    for child in children:
        if child.is_running():
            child.kill()


@pytest.mark.parametrize(("code", "status"), [(0, "succeeded"), (3, "failed")])
def test_nothing_survives_the_end_of_the_work(with_children, tmp_path, code, status):
    run, children = with_children
    (tmp_path / "code").write_text(str(code))
    (tmp_path / "code").rename(tmp_path / "go")
    assert run.finish(code).summary["status"] == status
    assert gone(children)


# All three take the same code. Other tests end runs by INT and HUP.
@pytest.mark.parametrize("number", [signal.SIGTERM, *scaled([], [signal.SIGINT, signal.SIGHUP])])
def test_nothing_survives_a_signal(with_children, number):
    run, children = with_children
    run.process.send_signal(number)
    assert run.finish(128 + number).summary["status"] == "interrupted"
    assert gone(children)


def test_nothing_survives_sigkill_of_the_launcher(with_children):
    run, children = with_children
    run.process.kill()
    until(lambda: gone(children) and not run.processes(), 10)


@pytest.mark.parametrize("which", [0, 1], ids=["watchdog", "agent"])
def test_nothing_survives_sigkill_of_an_agent(with_children, which):
    run, children = with_children
    run.agents()[which].kill()
    assert "The agent that ran this host's tasks was killed" in run.finish(1).screen
    assert run.summary["status"] == "failed"
    assert gone(children)


def test_the_launcher_cleans_up_when_agent_and_watchdog_die_together(with_children):
    run, _ = with_children
    agents = run.agents()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in agents:
            process.send_signal(number)
    run.finish(1)


def test_term_for_the_agent_stops_the_run_in_good_order(with_children):
    run, children = with_children
    run.agents()[0].terminate()
    run.finish(143)
    assert gone(children)


def test_a_second_ctrl_c_kills_at_once(run_spec, script):
    run = run_spec(
        {"worker": {"command": script(IGNORES_TERM)}, "ps": {"command": script(IGNORES_TERM)}},
        timeouts={"stop": 600},
    )
    run.expect("up", 2)
    run.process.send_signal(signal.SIGINT)
    run.expect("Press Ctrl-C again")
    run.process.send_signal(signal.SIGINT)
    assert "worker:0 (killed), ps:0 (killed)" in run.finish(130, seconds=10).screen


@pytest.mark.parametrize("wrapper", ["{}", "sh -c '{}; true'"], ids=["plain", "under a shell"])
def test_a_task_that_saves_on_term_gets_its_grace_with_the_ps_up(run_spec, script, wrapper):
    command = script("""
        def save(*_):
            time.sleep(1.5)
            os.kill(int(open("ps").read()), 0)
            print("saved")
            sys.exit()

        if me == "ps:0":
            open("ps", "w").write(str(os.getpid()))
        else:
            signal.signal(signal.SIGTERM, save)
        print("up")
        signal.pause()
    """)
    saving = wrapper.format(command.replace("python", sys.executable))
    run = run_spec({"ps": {"command": command}, "worker": {"command": saving}})
    run.expect("up", 2)
    run.process.terminate()
    assert run.finish(143).lines_of("worker:0")[-1] == "saved"


def test_a_paused_task_still_gets_its_term(run_spec, script):
    command = script("""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
        print("pid", os.getpid())
        signal.pause()
    """)
    run = run_spec({"worker": {"command": command}})
    psutil.Process(int(run.expect(r"pid (\d+)\n")[0])).suspend()
    run.process.terminate()
    assert "saved" in run.finish(143).lines_of("worker:0")


def test_an_evaluator_that_outlasts_the_chief_finishes(run_spec, script):
    evaluate = script("time.sleep(1.5); print('evaluated')")
    jobs = {"chief": {"command": "true"}, "evaluator": {"command": evaluate}}
    run = run_spec(jobs, timeouts={"linger": 0}).finish()
    assert run.lines_of("evaluator:0") == ["evaluated"]


def test_other_commands_linger_and_the_summary_names_those_that_were_stopped(run_spec):
    jobs = {
        "chief": {"command": "true"},
        "worker": {"command": "sleep 0.3"},
        "ps": {"command": "sleep 600"},
    }
    run = run_spec(jobs, timeouts={"linger": 2}).finish()
    assert run.screen.splitlines()[-1] == "Had to be stopped: ps:0"
    tasks = run.summary["tasks"]
    assert [(task["stopped"], task["exit_code"]) for task in tasks.values()] == [
        (False, 0),
        (False, 0),
        (True, 143),
    ]


def test_a_spec_without_a_command_serves_until_it_is_stopped(run_spec):
    run = run_spec({"ps": 1, "worker": 2})
    run.expect(r"Serving until stopped.\n  ps: 127.0.0.1:\d+\n  worker: \S+,\S+")
    idle = [psutil.Process(run.process.pid), *run.agents()]
    switches = sum(process.num_ctx_switches().voluntary for process in idle)
    time.sleep(1)  # the stretch that is being observed
    assert sum(process.num_ctx_switches().voluntary for process in idle) - switches < 10
    run.process.send_signal(signal.SIGINT)
    assert "|" not in run.finish(130).screen, "TensorFlow's start-up lines reached the console"
    assert b"Started server" in run.log("ps:0")


def test_a_job_restarts_on_its_address_as_often_as_it_may(run_spec, script):
    command = script("print(os.environ['TFCLUSTER_ATTEMPT'], sys.argv[1]); sys.exit(4)")
    run = run_spec({"worker": {"command": command + " {address}", "restarts": 2}}).finish(4)
    attempts, addresses = zip(*(line.split() for line in run.lines_of("worker:0")), strict=True)
    assert (attempts, len(set(addresses))) == (("0", "1", "2"), 1)
    assert run.summary["tasks"]["worker:0"]["restarts"] == 2
    assert run.log("worker:0").count(b"127.0.0.1") == 3


def test_the_whole_cluster_restarts_after_a_failure(run_spec, script):
    command = script("""
        if os.environ["TFCLUSTER_ATTEMPT"] == "0":
            sys.exit(1) if me == "worker:0" else signal.pause()
    """)
    run = run_spec({"worker": {"replicas": 2, "command": command}}, restarts=1).finish()
    assert [task["restarts"] for task in run.summary["tasks"].values()] == [1, 1]
    assert "worker:0 exited with code 1. Restarting the cluster (1 of 1)" in run.screen
