"""A kill for lack of memory is reported as a fact, and no other SIGKILL passes for one."""

import os
import uuid

import pytest
from waiting import until

from tfcluster.agent.processes.oom_watch import OomWatch
from tfcluster.system import cgroups, oom
from tfcluster.system.event_loop import EventLoop

HOG = "b'x' * (400 << 20)"  # bounded, in case the limit does not hold


@pytest.fixture
def limited():
    """The start of a command line that runs in a new control group with 200 MB, below our own."""
    for parent in cgroups.folders("memory"):
        for limit in ("memory.limit_in_bytes", "memory.max"):
            if (parent / limit).exists():
                yield from _group(parent / f"tfcluster-test-{uuid.uuid4().hex}", limit)
                return
    pytest.skip("needs a memory control group")


def _group(group, limit):
    try:
        group.mkdir()
    except OSError:
        pytest.skip("needs the right to make a control group")
    try:
        if not (group / limit).exists():
            pytest.skip("needs a control group that may limit memory")
        (group / limit).write_text(str(200 << 20))
        for name in ("memory.swappiness", "memory.swap.max"):
            if (group / name).exists():
                (group / name).write_text("0")
        yield ["sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh"]
    finally:
        until(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()


def test_a_task_that_the_kernel_kills_for_memory_is_said_to_be(limited, run_spec, script):
    command = script(f"{HOG} if me == 'worker:1' else signal.pause()")
    run = run_spec({"worker": {"command": command, "replicas": 2}}, prefix=limited).finish(137)
    assert "Root cause: worker:1 was killed by the kernel for lack of memory\n" in run.screen
    assert "Hint: Give the job more memory" in run.screen
    assert [task["out_of_memory"] for task in run.summary["tasks"].values()] == [False, True]


def test_so_is_one_whose_fork_server_it_kills(limited, run_spec, tmp_path):
    (tmp_path / "tensorflow.py").write_text(HOG)
    run = run_spec({"ps": 2}, env={"PYTHONPATH": "."}, prefix=limited).finish(137)
    assert [task["out_of_memory"] for task in run.summary["tasks"].values()] == [True, True]


def test_a_child_that_it_kills_is_a_hint_for_the_failure_of_the_task(limited, run_spec, script):
    command = script(f"subprocess.run([sys.executable, '-c', {HOG!r}], check=True)")
    run = run_spec({"worker": {"command": command}}, prefix=limited).finish(1)
    assert "Hint: While it ran, the kernel killed a process for lack of memory" in run.screen
    assert not run.summary["tasks"]["worker:0"]["out_of_memory"]


@pytest.mark.parametrize("counter", ["memory.oom_control", "memory.events", "vmstat"])
@pytest.mark.parametrize(
    ("history", "evidence"),
    [
        ("kill count", "victim"),
        ("kill", "none"),
        ("count poll kill", "nearby"),
        ("kill kill_other count", "nearby"),
        ("kill kill_other count count", "victim"),
    ],
)
def test_the_victim_is_who_dies_as_the_count_rises(
    monkeypatch, tmp_path, counter, history, evidence
):
    dying, kills = set(), 7

    def write():
        for name in (counter, "vmstat"):
            (tmp_path / name).write_text(f"oom_kill_disable 0\noom 3\noom_kill {kills}\n")

    write()
    monkeypatch.setattr(cgroups, "folders", lambda controller: [tmp_path])
    monkeypatch.setattr(oom, "HOST_COUNTER", tmp_path / "vmstat")
    monkeypatch.setattr(oom, "may_have_got_sigkill", dying.__contains__)
    loop = EventLoop()
    watch = OomWatch(loop, lambda: {1, 2})
    watch.begin("worker:0")
    for step in history.split():
        dying |= {"kill": {1}, "kill_other": {2}}.get(step, set())
        kills += step == "count"
        write()
        if step == "poll":
            watch.poll()
    watch.poll()
    loop.close()
    assert watch.end("worker:0", 1) == evidence


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux")
def test_a_process_shows_its_sigkill_until_it_is_reaped(program):
    process = program("sleep", "600").process
    assert not oom.may_have_got_sigkill(process.pid)
    process.kill()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    assert oom.may_have_got_sigkill(process.pid)
