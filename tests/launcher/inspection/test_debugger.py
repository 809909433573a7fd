"""The debugger and tmux, through real terminals."""

import os
import re
import shutil
import subprocess
import tempfile

import pytest
from effort import scaled
from waiting import until

COUNTS = """
    count, going = 0, True
    print("here")
    while going:
        count += 1; time.sleep(0.01)
    print("let go")
"""


def type_at(terminal, task, line):
    terminal.expect_exact(f"{task} (Pdb) ")
    terminal.sendline(line)


def test_breakpoints_come_one_at_a_time_on_the_launchers_terminal(shell, script):
    command = script("""
        value = me.upper()
        breakpoint()
        print("first", value)
        print("second", value)
    """)
    terminal = shell.terminal("run", shell.spec({"worker": {"replicas": 2, "command": command}}))
    seen = []
    for _ in range(2):
        terminal.expect(r"(worker:\d) is at a breakpoint")
        seen.append(task := terminal.match[1])
        type_at(terminal, task, "p value")
        terminal.expect_exact(repr(task.upper()))
        type_at(terminal, task, "value += '!'")
        type_at(terminal, task, "next")
        terminal.expect_exact(f"{task} (Pdb) ")
        assert "is at a breakpoint" not in terminal.before
        terminal.sendline("c")
    shell.finish(terminal)
    assert sorted(seen) == ["worker:0", "worker:1"]
    assert shell("logs", shell.name, "worker:1") == "first WORKER:1!\nsecond WORKER:1!\n"


@pytest.mark.parametrize("via", scaled(["auto"], ["auto", "server"]))
def test_timeouts_are_held_at_a_prompt_and_go_on_after_it(shell, script, via):
    command = script(f"""
        import tfcluster
        task = tfcluster.current_task()
        barrier = task.barrier("b", via={via!r})
        barrier.wait()
        if me == "worker:0":
            breakpoint()
        else:
            while not os.path.exists("stopped"):
                time.sleep(0.01)
            print("waiting")
        barrier.wait(timeout=2 if me == "worker:1" else None)
        print("passed")
        barrier.wait(timeout=0.1) if me == "worker:1" else signal.pause()
    """)
    job = {"replicas": 2, "command": command, "preload": via == "server"}
    terminal = shell.terminal("run", shell.spec({"worker": job}))
    type_at(terminal, "worker:0", "open('stopped', 'w').close()")
    shell.await_log("worker:1", "waiting")
    assert shell.status()["worker:0"]["state"] == "debugging"
    type_at(terminal, "worker:0", "time.sleep(2.5)")  # longer than the other may wait
    terminal.expect_exact("worker:0 (Pdb) ")
    assert "waiting" not in terminal.before, "other tasks' lines wait for the prompt to close"
    terminal.sendline("c")
    screen = shell.finish(terminal, 1)
    assert "worker:1 | waiting" in screen
    assert "worker:1 | passed" in screen
    assert "Root cause: worker:0 kept worker:1 waiting, so worker:1 raised BarrierTimeout" in screen


def test_the_runs_own_timeout_is_held_too(shell, script):
    job = {"command": script("breakpoint()\nprint('went on')\nsignal.pause()")}
    spec = shell.spec({"worker": job}, timeouts={"run": 4})
    terminal = shell.terminal("run", spec)
    type_at(terminal, "worker:0", "time.sleep(4)")
    type_at(terminal, "worker:0", "c")
    screen = shell.finish(terminal, 124)
    assert screen.index("| went on") < screen.index("Timed out")


def test_pdb_stops_where_the_exception_was_raised_and_the_run_then_fails(shell, script):
    command = script("""
        def divide(by):
            return 1 / by
        divide(0) if me == "worker:1" else signal.pause()
    """)
    spec = shell.spec({"worker": {"replicas": 2, "command": command}})
    terminal = shell.terminal("run", spec, "--pdb")
    terminal.expect_exact("ZeroDivisionError")
    type_at(terminal, "worker:1", "p by + 41")
    terminal.expect(r"\n41\r")
    assert shell.status()["worker:0"]["state"] == "running"
    type_at(terminal, "worker:1", "q")
    assert "Root cause: worker:1 raised ZeroDivisionError" in shell.finish(terminal, 1)
    assert shell.processes() == []


def test_one_bug_in_every_task_gives_one_prompt(shell, script):
    spec = shell.spec({"worker": {"replicas": 3, "command": script("1 / 0")}})
    terminal = shell.terminal("run", spec, "--pdb")
    terminal.expect_exact("(Pdb) ")
    shell.status(lambda tasks: {task["state"] for task in tasks.values()} == {"debugging"})
    terminal.sendline("q")
    assert "(Pdb)" not in shell.finish(terminal, 1)


def test_debug_says_when_its_task_has_ended(shell, script):
    shell.launch({"worker": {"replicas": 2, "command": script(COUNTS)}})
    shell.await_log("worker:0", "here")
    typed = "break 4\ngoing = False\nc\n"
    assert "worker:0 has ended" in shell("debug", shell.name, "worker:0", input=typed)


@pytest.mark.parametrize(("ending", "code"), [("interrupt", 130), ("kill", 137), ("quit", 1)])
def test_a_prompt_does_not_keep_a_run_from_ending(shell, script, ending, code):
    spec = shell.spec({"worker": {"command": script("breakpoint()\nsignal.pause()")}})
    terminal = shell.terminal("run", spec)
    terminal.expect_exact("worker:0 (Pdb) ")
    if ending == "kill":
        shell.process(shell.status()["worker:0"]["pid"]).kill()
    else:
        terminal.sendintr() if ending == "interrupt" else terminal.sendline("q")
    shell.finish(terminal, code)
    assert shell.processes() == []


def test_debug_breaks_into_a_running_task_and_leaving_lets_it_go_on(shell, script):
    jobs = {"worker": {"command": script(COUNTS)}, "other": {"command": "sleep 1000"}}
    shell.launch(jobs)
    shell.await_log("worker:0", "here")
    assert "runs no Python" in shell("debug", shell.name, "other:0", code=1)

    terminal = shell.terminal("debug", shell.name, "worker:0")
    terminal.expect_exact("worker:0 (Pdb) ")
    assert re.search(r"> .*script\.py\(\d+\)<module>", terminal.before)
    assert "on another terminal" in shell("debug", shell.name, "worker:0", code=1)
    terminal.close()
    shell.status(lambda tasks: tasks["worker:0"]["state"] == "running")

    terminal = shell.terminal("debug", shell.name, "worker")
    type_at(terminal, "worker:0", "run")
    terminal.expect_exact("no such command")
    type_at(terminal, "worker:0", "tbreak 8")
    type_at(terminal, "worker:0", "going = False")
    type_at(terminal, "worker:0", "c")
    terminal.expect_exact('-> print("let go")')
    type_at(terminal, "worker:0", "q")
    shell.finish(terminal)
    shell.await_log("worker:0", "let go")


THREE_BREAKPOINTS = """
    for step in range(3):
        breakpoint()
        print("step", step)
    signal.pause()
"""


def test_a_breakpoint_without_a_terminal_waits_for_debug(shell, script):
    shell.launch({"worker": {"command": script(THREE_BREAKPOINTS)}})
    for step in range(2):
        shell.status(lambda tasks: tasks["worker:0"]["state"] == "debugging")
        session = shell("debug", shell.name, "worker:0", input="p step\nc\n")
        assert f"(Pdb) p step\n{step}\n" in session
        shell.await_log("worker:0", f"step {step}")


def test_only_the_first_breakpoint_waits_if_nobody_comes(shell, script):
    jobs = {"worker": {"command": script(THREE_BREAKPOINTS)}}
    shell("up", shell.spec(jobs, timeouts={"sync": 1}))
    shell.await_log("worker:0", "step 2")
    (log,) = shell.folder.glob(".tfcluster/runs/*/launcher.log")
    assert f"run: tfcluster debug {shell.name} worker:0" in log.read_text()
    assert log.read_text().count("Nobody came") == 1


@pytest.fixture
def tmux(shell):
    """Runs a command on a tmux server that only this test has."""
    if not shutil.which("tmux"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this needs tmux")

    def tmux(*args):
        return subprocess.run(["tmux", *args], env=shell.env, capture_output=True, text=True).stdout

    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket
        shell.env["TMUX_TMPDIR"] = folder
        yield tmux


def test_tmux_gives_each_task_a_window_with_its_output_and_prompt(shell, script, tmux):
    command = script("""
        print("I am", me)
        if me == "worker:1":
            breakpoint()
            print("went on")
    """)
    spec = shell.spec({"worker": {"replicas": 2, "command": command}})
    terminal = shell.terminal("run", spec, "--tmux")
    session = f"tfcluster-{shell.name}"

    def window(index):
        return tmux("capture-pane", "-p", "-t", f"{session}:{index}")

    until(lambda: "worker:1 (Pdb)" in window(1), explain=lambda: window(1), pause=0.1)
    assert tmux("list-windows", "-t", session, "-F", "#W").split() == ["worker:0", "worker:1"]
    until(lambda: window(0).strip() == "I am worker:0", pause=0.1)
    assert window(1).startswith("I am worker:1\n")
    terminal.expect_exact("(Pdb)")  # that window has come to the front
    tmux("send-keys", "-t", f"{session}:1", "c", "Enter")
    screen = shell.finish(terminal)
    assert "succeeded" in screen
    assert "no terminal" not in screen
    until(lambda: not shell.processes())
