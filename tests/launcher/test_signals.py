"""Warnings, ignored signals and suspensions."""

import contextlib
import os
import shlex
import signal
import sys
import time

import pexpect
import psutil
import pytest
from job_control import AS_A_JOB, launcher_of
from programs import TFCLUSTER
from waiting import TIMEOUT, until

from tfcluster import clock
from tfcluster.system.processes import is_paused, send_signal

LISTENER = """
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: os.write(1, b"got %d\\n" % number))
    print("pid", os.getpid())
    while not os.path.exists("done"):
        time.sleep(0.01)
"""
USR1, USR2 = (f"got {number:d}" for number in (signal.SIGUSR1, signal.SIGUSR2))


def test_warnings_reach_each_command_that_handles_them(run_spec, script, tmp_path):
    command = script(LISTENER)
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty/tensorflow.py").touch()  # the fork is the subject, and not the import
    jobs = {
        "plain": {"command": command},
        "forked": {"command": command, "preload": True, "env": {"PYTHONPATH": "empty"}},
        "wrapped": {"command": ["sh", "-c", f"{sys.executable} script.py; true"]},
        "trapped": {"command": ["bash", "-c", f"trap true EXIT; {sys.executable} script.py; true"]},
        "deaf": {"command": ["sh", "-c", "until [ -e done ]; do sleep 0.05; done"]},
    }
    run = run_spec(jobs)
    run.expect("pid", 4)
    run.process.send_signal(signal.SIGUSR1)
    run.process.send_signal(signal.SIGUSR2)
    run.expect(r"got \d", 8)
    run.expect("SIGUSR2 was not passed on to deaf:0, where no process has a handler")
    (tmp_path / "done").touch()
    run.finish()
    for task in ("plain:0", "forked:0", "wrapped:0", "trapped:0"):
        assert sorted(run.lines_of(task)[-2:]) == [USR1, USR2]


@pytest.mark.parametrize("who", ["every process", "launcher and watchdog", "watchdog"])
def test_a_warning_arrives_once_whoever_is_signalled(run_spec, script, tmp_path, who):
    run = run_spec({"worker": {"command": script(LISTENER)}})
    run.expect("pid")
    launcher, watchdog = psutil.Process(run.process.pid), run.agents()[0]
    targets = {"every process": run.processes(), "launcher and watchdog": [launcher, watchdog]}
    send_signal(targets.get(who, [watchdog]), signal.SIGUSR1)
    run.process.send_signal(signal.SIGUSR2)  # a second USR1 would come before it
    run.expect(USR2)
    (tmp_path / "done").touch()
    assert run.finish().lines_of("worker:0").count(USR1) == 1


def test_a_warning_before_any_command_runs_does_no_harm(program, tmp_path):
    os.mkfifo(tmp_path / "spec.yaml")
    run = program(*TFCLUSTER, "run", "spec.yaml")
    with (tmp_path / "spec.yaml").open("w") as spec:  # which returns once the launcher reads it
        run.process.send_signal(signal.SIGUSR1)
        spec.write("jobs: {worker: {command: 'true'}}")
    until(lambda: run.process.send_signal(signal.SIGUSR1) or "succeeded" in run.screen)


def test_up_passes_warnings_on_while_it_waits(program, script, tmp_path):
    # It waits for a server that this ps never starts.
    (tmp_path / "spec.yaml").write_text(f"jobs: {{ps: {{command: {script(LISTENER)}}}}}")
    run = program(*TFCLUSTER, "up", "spec.yaml", "--set", f"name=warned-{os.getpid()}")
    until(lambda: [*tmp_path.glob(".tfcluster/runs/*/logs/ps-0.log")] and run.log("ps:0"))
    run.process.send_signal(signal.SIGUSR1)
    until(lambda: USR1.encode() in run.log("ps:0"), explain=lambda: run.screen)
    run.process.terminate()
    run.finish(143)


@pytest.mark.parametrize(
    ("ignored", "last"), [("INT QUIT HUP TSTP USR1", signal.SIGTERM), ("TERM", signal.SIGHUP)]
)
def test_an_ignored_signal_stays_ignored_and_tasks_can_still_be_stopped(run_spec, ignored, last):
    prefix = [*AS_A_JOB, "sh", "-c", f'trap "" {ignored}; exec "$@"', "sh"]
    jobs = {"worker": {"command": ["sh", "-c", "echo up; exec sleep 600"]}}
    run = run_spec(jobs, prefix=prefix, timeouts={"stop": 600})
    run.expect(r"\| up")
    launcher = launcher_of(run)
    ours = [launcher, *launcher.children(recursive=True)]
    for name in ignored.split():
        send_signal(ours[:3] if name == "TERM" else ours, signal.Signals[f"SIG{name}"])
    launcher.send_signal(last)
    assert run.finish(128 + last).screen.count("Got SIG") == 1
    assert run.summary["tasks"]["worker:0"]["signal"] == "SIGTERM"


def test_ctrl_z_pauses_the_tasks_too_and_fg_resumes_them(script, tmp_path):
    command = shlex.join([*TFCLUSTER, "run", "--", *script(LISTENER).split()])
    options = {"cwd": tmp_path, "timeout": TIMEOUT, "env": {**os.environ, "HISTFILE": ""}}
    with contextlib.closing(pexpect.spawn("bash", ["--norc"], **options)) as shell:
        shell.sendline(command)
        shell.expect(r"pid (\d+)\r")
        task = psutil.Process(int(shell.match[1]))
        for _ in range(2):
            shell.sendcontrol("z")
            shell.expect("Stopped")
            assert is_paused(task)
            shell.sendline("fg")
            until(lambda: not is_paused(task))
        (tmp_path / "done").touch()
        shell.expect("succeeded")


@pytest.mark.parametrize("prefix", [[], AS_A_JOB], ids=["no shell", "a shell's job"])
def test_tstp_stop_and_cont_leave_nothing_stopped(run_spec, script, tmp_path, prefix):
    run = run_spec({"worker": {"command": script(LISTENER)}}, prefix=prefix)
    run.expect("pid")
    everyone = run.processes()
    for gap in (0, 0.0002, 0.001, 0.005, 0.02, 0.1):
        for number in (signal.SIGTSTP, signal.SIGSTOP, signal.SIGCONT):
            send_signal(everyone, number)
            time.sleep(gap)  # the timing under test
        until(lambda: not any(map(is_paused, everyone)), 10)
    (tmp_path / "done").touch()
    run.finish()


def test_a_suspension_does_not_count_against_a_timeout(run_spec, tmp_path):
    command = ["sh", "-c", "echo up; until [ -e done ]; do sleep 0.05; done; sleep 0.2"]
    run = run_spec({"worker": {"command": command}}, timeouts={"run": 3})
    run.expect(r"\| up")
    everyone = run.processes()
    send_signal(everyone, signal.SIGSTOP)
    (tmp_path / "done").touch()
    time.sleep(3)  # the suspension itself
    send_signal(everyone, signal.SIGCONT)
    run.finish()


def test_a_barrier_does_not_time_out_under_ctrl_z(run_spec, script, tmp_path):
    command = script("""
        import tfcluster

        barrier = tfcluster.current_task().barrier("both")
        barrier.wait()
        print("up")
        while me == "worker:1" and not os.path.exists("done"):
            time.sleep(0.01)
        barrier.wait(timeout=3)
    """)
    (tmp_path / "tensorflow.py").touch()  # this barrier does not use it
    job = {"replicas": 2, "command": command, "preload": True, "env": {"PYTHONPATH": "."}}
    run = run_spec({"worker": job}, prefix=AS_A_JOB)
    run.expect(r"\| up", 2)
    launcher = launcher_of(run)
    launcher.send_signal(signal.SIGTSTP)
    until(lambda: is_paused(launcher))
    (tmp_path / "done").touch()
    time.sleep(3)  # the suspension itself
    launcher.resume()
    run.finish()


def test_a_stop_does_not_wait_for_a_suspended_host(run_spec, script):
    timeouts = {"heartbeat": 1, "sync": 1}
    run = run_spec({"worker": {"command": script(LISTENER)}}, timeouts=timeouts)
    run.expect("pid")
    agent = run.agents()[1]
    written = agent.io_counters().write_count
    agent.send_signal(signal.SIGTSTP)
    until(lambda: agent.io_counters().write_count > written + 3)  # a few rounds of its event loop
    agent.suspend()
    time.sleep(1.5)  # the suspension itself, which would be a loss if it had not been announced
    assert run.process.poll() is None
    run.process.terminate()
    run.finish(143)


def test_time_stands_still_only_while_a_tick_is_overdue(monkeypatch):
    now = 0.0
    monkeypatch.setattr(clock, "_ticks", (float("inf"), 0.0))
    monkeypatch.setattr(clock, "time", type("time", (), {"monotonic": lambda: now}))
    clock.tick()
    now = 100.0
    assert clock.running_time() == 1
    clock.tick()
    now = 100.5
    assert clock.running_time() == 1.5
    clock.stop_ticking()
    now = 200.5
    assert clock.running_time() == 101.5


def test_a_suspension_does_not_count_against_a_tasks_own_deadline(
    tf_cluster_factory, script, tmp_path
):
    command = script("""
        import tfcluster

        task = tfcluster.current_task()
        lock = task.lock("held", timeout=4)
        if me == "worker:0":
            with lock:
                task.barrier("taken").wait()
                time.sleep(0.5)  # for the other to begin its wait
                print("up")
                while not os.path.exists("done"):
                    time.sleep(0.01)
                time.sleep(0.5)
        else:
            task.barrier("taken").wait()
            with lock:
                pass
    """)
    job = {"replicas": 2, "command": command, "preload": True}
    with tf_cluster_factory(ps=1, worker=job, workdir=tmp_path) as cluster:
        until(lambda: "up\n" in cluster["worker:0"].logs(), explain=cluster["worker:0"].logs)
        pids = {task.pid for task in cluster}
        everyone = [each for each in psutil.Process().children(recursive=True) if each.pid in pids]
        assert len(everyone) == 3
        send_signal(everyone, signal.SIGSTOP)
        (tmp_path / "done").touch()
        time.sleep(4)  # the suspension itself
        send_signal(everyone, signal.SIGCONT)
        cluster.wait(TIMEOUT)
