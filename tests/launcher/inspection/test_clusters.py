"""`up`, `ls`, `logs` and `down`, and who may use the control socket."""

import json
import os
import random
import re
import socket
import sys

import pexpect
import pytest
from waiting import until

from tfcluster.protocol import directory
from tfcluster.protocol import messages as m
from tfcluster.protocol.wire.blocking_channel import BlockingChannel, socket_address
from tfcluster.protocol.wire.framing import encode

WAITS = "print('here', me); signal.pause()"


def listed(shell):
    return [each for each in json.loads(shell("ls", "--json")) if each["name"] == shell.name]


def test_a_cluster_stays_up_until_down_and_then_leaves_nothing(shell, script):
    spec = shell.spec({"worker": {"replicas": 2, "command": script(WAITS)}})
    printed = shell("up", spec)
    (cluster,) = listed(shell)
    assert printed == f"worker: {','.join(cluster['cluster']['worker'])}\n"
    assert (cluster["state"], cluster["started_by"]) == ("running", "up")
    assert "is running already" in shell("up", spec, code=1)
    assert [shell.name, "running"] in [line.split()[:2] for line in shell("ls").splitlines()]

    follower = shell.terminal("logs", shell.name, "worker:1", "-f")
    follower.expect_exact("here worker:1")
    shell.await_log("worker:0", "here")
    shell("down", shell.name)
    assert "worker:0" not in shell.finish(follower)
    assert shell.processes() == []
    assert listed(shell) == []
    assert shell("logs", shell.name) == "worker:0 | here worker:0\nworker:1 | here worker:1\n"
    assert "Its last run here was interrupted" in shell("status", shell.name, code=1)
    (log,) = shell.folder.glob(".tfcluster/runs/*/launcher.log")
    assert "as `tfcluster down` asks" in log.read_text()


def test_up_reports_a_cluster_that_cannot_start(shell):
    spec = shell.spec({"worker": {"command": "no-such-program"}})
    assert "no-such-program" in shell("up", spec, code=2)
    assert shell.processes() == []


def test_up_reports_a_command_that_fails_at_once(shell):
    spec = shell.spec({"worker": {"command": ["sh", "-c", "echo oh no; exit 7"]}})
    assert "Root cause: worker:0 exited with code 7" in shell("up", spec, code=7)
    assert shell.processes() == []


def test_up_waits_for_the_server_of_a_ps_with_a_command(shell, script):
    command = script("""
        time.sleep(2)  # as an import would
        server = socket.create_server(("", int(sys.argv[1].split(":")[1])))
        signal.pause()
    """)
    printed = shell("up", shell.spec({"ps": {"command": command + " {address}"}}))
    socket.create_connection(("127.0.0.1", int(printed.rpartition(":")[2]))).close()
    narrow = shell.finish(shell.terminal("ls", columns=50))
    assert re.search(rf"{shell.name} +running .* {shell.launcher().pid}", narrow)


def test_a_foreground_run_is_reached_too_and_a_namesake_gets_a_number(shell, script):
    spec = shell.spec({"worker": {"command": script(WAITS)}})
    first = shell.terminal("run", spec)
    first.expect_exact("here worker:0")
    second = shell.terminal("run", spec)
    second.expect_exact(f"Starting {shell.name}-2 ")
    assert "is no job or task" in shell("logs", shell.name, "worker:7", code=2)
    shell("down", f"{shell.name}-2")
    shell.finish(second, 143)
    assert shell.status()["worker:0"]["state"] == "running"
    shell("down", shell.name)
    assert "as `tfcluster down` asks" in shell.finish(first, 143)


def test_a_killed_launcher_leaves_no_state_and_its_name_is_free(shell, script):
    spec = shell.spec({"worker": {"command": script(WAITS)}})
    shell("up", spec)
    shell.launcher().kill()
    until(lambda: not shell.processes())
    assert listed(shell) == []
    assert "left no summary, so it was killed" in shell("down", shell.name, code=1)
    assert json.loads(shell("up", spec, "--json"))["name"] == shell.name


def test_a_frozen_launcher_is_named_and_does_not_hang_ls(shell, script):
    shell("up", shell.spec({"worker": {"command": script(WAITS)}}))
    shell.launcher().suspend()
    assert listed(shell) == [{"name": shell.name, "state": "not answering"}]


def test_up_that_is_interrupted_takes_the_cluster_along(shell):
    terminal = shell.terminal("up", shell.spec({"ps": 1}))
    terminal.expect_exact("Starting")
    terminal.sendintr()
    terminal.expect(pexpect.EOF)
    until(lambda: not shell.processes())


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_hung_up_on(shell, script, program):
    shell.launch({"worker": {"command": script(WAITS)}})
    client = f"""
import contextlib, os, socket
os.setuid(65534)
sock = socket.socket(socket.AF_UNIX)
sock.connect({socket_address(directory.address_of(shell.name))!r})
with contextlib.suppress(ConnectionError):
    sock.sendall({b"".join(encode(m.ControlRequest("down", "")))!r})
    assert sock.recv(1) == b""
"""
    program(sys.executable, "-c", client).finish()
    assert shell.status()["worker:0"]["state"] == "running"


def test_nonsense_on_the_control_socket_does_not_harm_the_run(shell, script):
    shell.launch({"worker": {"command": script(WAITS)}})
    chance = random.Random(0)
    values = [None, 1, -1.5, True, "", "worker", "worker:0", "x:1", "\0\ud800", [], [1], {"a": 1}]
    verbs = ["describe", "status", "stacks", "window", "other"]
    for _ in range(300):
        a, b, c = chance.choices(values, k=3)
        kinds = [
            m.ControlRequest(a, b),
            m.ControlRequest(chance.choice(verbs), b),
            m.Hello(a, b, c),
        ]
        kinds += [m.DebuggerInput(a, b, b"x"), m.Notice(a), m.Exited(a, b), m.Interrupted(a)]
        data = b"".join(b"".join(encode(each)) for each in chance.choices(kinds, k=2))
        with directory.dial(shell.name) as sock:
            sock.sendall(data + chance.randbytes(chance.choice([0, 20])))
    assert shell.status()["worker:0"]["state"] == "running"
    with directory.dial(shell.name) as sock:
        connection = BlockingChannel(sock)
        connection.send(m.ControlRequest("dance", ""))
        assert "another version" in connection.receive().reason


def test_without_abstract_sockets_a_stale_file_is_cleared(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(directory.linux, "LINUX", False)
    monkeypatch.setattr(directory.tempfile, "tempdir", str(tmp_path_factory.mktemp("t")))
    with socket.socket(socket.AF_UNIX) as crashed:
        crashed.bind(directory.address_of("a"))
    assert directory.names() == ["a"]
    assert directory.dial("a") is None
    assert directory.names() == []
    name, listener = directory.listen("a")
    assert (name, directory.names()) == ("a", ["a"])
    directory.stop_listening(name, listener)
    assert directory.names() == []
