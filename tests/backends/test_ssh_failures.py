"""Each way in which a host can fail names that host and the cure, and leaves nothing."""

import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
from backends.services import eventually
from effort import scaled
from programs import ROOT
from waiting import TIMEOUT, until

from tfcluster.backends.ssh import OpenSsh
from tfcluster.errors import LaunchError, SpecError
from tfcluster.spec import spec_from_dict

STARTED = {"worker": {"replicas": 3, "command": ["touch", "started"]}}
WAITING = {"worker": {"replicas": 2, "command": ["sh", "-c", "echo up; exec sleep 600"]}}


@pytest.fixture
def refusal(sshd, tmp_path, monkeypatch):
    """Launches a spec that must start no task, with lines ahead of ssh's config. Returns why."""
    monkeypatch.chdir(tmp_path)

    def refusal(config="", error=LaunchError, ssh=None, **settings):
        (tmp_path / "config").write_text(f"{config}\nHost *\n{sshd.config.read_text()}")
        ssh = sshd.settings(args=["-F", str(tmp_path / "config")], **ssh or {})
        with pytest.raises(error) as caught:
            sshd.launch(jobs=STARTED, **{**ssh, **settings}).close()
        assert not (tmp_path / "started").exists()
        sshd.network.heal()
        eventually(lambda: not sshd.strays(), explain=sshd.strays)
        return str(caught.value)

    return refusal


def test_each_unreachable_host_is_named(sshd, refusal):
    sshd.network.block(sshd.network["b"], 22, verdict="reject with tcp reset")
    screen = refusal(hosts=["a", "b", "nowhere"])
    assert re.search(r"On b: It is unreachable.*\n.*Connection refused", screen)
    assert "On nowhere: Its name is unknown. Check the spelling" in screen
    assert "On a" not in screen


def test_a_host_that_drops_packets_is_named_within_the_start_timeout(sshd, refusal):
    sshd.network.block(sshd.network["c"], 22)
    screen = refusal(hosts=["c"], timeouts={"start": 6})
    assert re.search(r"On c: It is unreachable.*\n.*timed out", screen)


def test_a_refused_key_leads_to_no_prompt(sshd, refusal, tmp_path, monkeypatch):
    (tmp_path / "ask").write_text(f"#!/bin/sh\ntouch {tmp_path}/asked")
    (tmp_path / "ask").chmod(0o755)
    monkeypatch.setenv("SSH_ASKPASS", str(tmp_path / "ask"))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    screen = refusal("Host b\nPubkeyAuthentication no\nBatchMode no\nLogLevel QUIET", hosts=["b"])
    assert re.search(r"On b: It refused your key.*ssh-add.*`ssh -F \S+ b`", screen)
    assert not (tmp_path / "asked").exists()


def test_host_keys_stay_checked(sshd, refusal, tmp_path):
    known = tmp_path / "known"
    known.write_text(f"c {(sshd.folder / 'a.key.pub').read_text()}")
    before = known.read_text()
    screen = refusal(f"Host b c\nUserKnownHostsFile {known}", hosts=["b", "c"])
    assert "On b: Its host key is not known here. Run `ssh -F" in screen
    assert "On c: Its host key has changed." in screen
    assert known.read_text() == before


@pytest.mark.parametrize(
    ("fault", "cure"),
    [("UserKnownHostsFile /dev/null", "host key"), ("PubkeyAuthentication no", "refused your key")],
)
def test_a_jump_host_that_fails_is_not_taken_for_the_host_behind_it(refusal, fault, cure):
    screen = refusal(f"Host a\n{fault}\nHost b\nProxyJump a", hosts=["b"])
    assert re.search(f"On b: Its jump host .*{cure}", screen)


def test_options_that_ssh_refuses_are_named(refusal):
    assert "ssh refused its options. Check ssh.args" in refusal("NoSuchOption yes")


def ssh_command(args):
    spec = spec_from_dict(
        {"jobs": STARTED, "backend": "ssh", "hosts": ["a"], "ssh": {"args": args}}
    )
    return OpenSsh(spec).command("a")


@pytest.mark.parametrize("args", ["-n", "-p 22 -qf", "-4N", "-Wb:22"])
def test_options_that_take_the_input_or_output_are_refused(args):
    with pytest.raises(SpecError, match=f"ssh.args has {args.split()[-1]}, but"):
        ssh_command(args)


@pytest.mark.parametrize(
    ("args", "kept"),
    [("-lfred -i key", False), ("-CL 1:b:1", True), ("-o 'remoteforward 1 b:1'", True)],
)
def test_port_forwardings_apply_only_if_the_spec_asks_for_one(args, kept):
    assert ("-oClearAllForwardings=yes" not in ssh_command(args)) == kept


def test_a_missing_interpreter_or_tfcluster_and_a_different_one(sshd, refusal):
    _, b, c = sshd.hosts
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", sshd.private(b)], check=True)
    other = shutil.copytree(ROOT / "tfcluster", sshd.private(c) / "tfcluster")
    with (other / "errors.py").open("a") as file:
        file.write("# edited\n")
    python = sshd.private(c) / "bin/python"
    python.parent.mkdir()
    python.write_text(f'#!/bin/sh\nPYTHONPATH={sshd.PRIVATE} exec {sys.executable} "$@"')
    python.chmod(0o755)
    screen = refusal(ssh={"python": f"{sshd.PRIVATE}/bin/python"})
    assert re.search(r"On a: \S+ cannot be run. Set ssh.python", screen)
    assert re.search(r"On b: tfcluster is not installed for \S+ Install the same", screen)
    assert re.search(r"On c: .* is different from this machine's .* Install the same", screen)


def test_a_login_that_stalls_is_named_at_the_start_timeout(sshd, refusal):
    (sshd.home(sshd.network["b"]) / ".bashrc").write_text("echo 'Update now? [Y/n]'; read answer")
    screen = refusal(hosts=["b"], timeouts={"start": 5})
    assert re.search(r"On .*b.*timeouts.start.*start-up files.*\n +Update now\?", screen)


def test_a_missing_workdir_is_named_with_its_cures(sshd, refusal):
    (sshd.private(sshd.network["a"]) / "work").mkdir()
    screen = refusal(error=SpecError, hosts=["a", "c"], ssh={"workdir": f"{sshd.PRIVATE}/work"})
    assert re.search(r"On c: The workdir \S+ does not exist.*ssh.copy", screen)


@pytest.mark.parametrize("verdict", ["drop", "reject"])
def test_a_firewall_between_two_hosts_is_found_before_any_task_runs(sshd, refusal, verdict):
    a, _, c = sshd.hosts
    sshd.network.block(c, source=a, verdict=verdict)
    screen = refusal(timeouts={"start": 8})
    assert re.search(rf"On a: It cannot reach worker:2 on c at {c.address}:\d+ .*firewall", screen)
    assert "On b" not in screen


def test_a_port_that_is_taken_is_named_with_its_host(sshd, run_spec):
    jobs = {"worker": {**STARTED["worker"], "replicas": 2, "ports": [5000, 22]}}
    run = run_spec(jobs, prefix=sshd.prefix, **sshd.settings()).finish(1)
    assert re.search(r"On b: .*worker:1.* 22\b", run.screen)
    sshd.assert_idle()


def test_a_host_that_is_cut_off_is_named_and_ends_its_tasks_within_30_seconds(sshd, run_spec):
    assert spec_from_dict({"jobs": WAITING}).timeouts.heartbeat == 20
    b, heartbeat = sshd.network["b"], scaled(3, 20)
    run = run_spec(
        WAITING, prefix=sshd.prefix, timeouts={"heartbeat": heartbeat}, **sshd.settings()
    )
    run.expect(r"\| up", 2)
    sshd.network.cut_off(b)
    deadline = time.monotonic() + heartbeat + 10
    eventually(lambda: not sshd.strays(b), deadline - time.monotonic(), sshd.strays)
    run.finish(1, deadline - time.monotonic())
    assert re.search(
        rf"Root cause: Lost the host b, with worker:1. .* silent for {heartbeat} s", run.screen
    )
    assert sshd.strays() == []


def test_a_launcher_that_is_cut_off_and_killed_leaves_nothing(sshd, run_spec):
    run = run_spec(WAITING, prefix=sshd.prefix, timeouts={"heartbeat": 3}, **sshd.settings())
    run.expect(r"\| up", 2)
    sshd.network.cut_off(sshd.network.launcher)
    run.process.kill()
    eventually(lambda: not sshd.strays(), explain=sshd.strays)


def test_a_short_partition_does_no_harm(sshd, run_spec, tmp_path):
    wait = "echo up; until [ -e {} ]; do sleep 0.05; done"
    command = f"{wait.format('cut')}; touch said-{{index}}; {wait.format('healed')}"
    jobs = {"worker": {"replicas": 2, "command": ["sh", "-c", command]}}
    run = run_spec(jobs, prefix=sshd.prefix, **sshd.settings())
    run.expect(r"\| up", 2)
    sshd.network.cut_off(sshd.network["b"])
    (tmp_path / "cut").touch()
    until((tmp_path / "said-1").exists)
    run.expect(r"\| up", 3)
    sshd.network.heal()
    (tmp_path / "healed").touch()
    assert run.finish().lines_of("worker:1") == ["up", "up"]


def test_a_firewall_that_admits_only_the_jobs_ports_is_enough(sshd, tmp_path):
    for host in sshd.hosts:
        sshd.network.block(host, "5003-65535")
    jobs = {"worker": {**STARTED["worker"], "replicas": 2, "ports": [5000, 5001]}}
    with sshd.launch(jobs=jobs, workdir=tmp_path) as cluster:
        cluster.wait(TIMEOUT)
    assert (tmp_path / "started").exists()


def test_a_host_whose_agent_is_told_to_stop_is_named(sshd, run_spec):
    run = run_spec(WAITING, prefix=sshd.prefix, **sshd.settings())
    run.expect(r"\| up", 2)
    (task,) = [process for process in sshd.network["b"].processes() if process.name() == "sleep"]
    agent = task.parent()
    assert agent in sshd.network["b"].processes(), "the parent of an orphan is not ours to signal"
    agent.terminate()
    assert "Got SIGTERM on b, which may be going down" in run.finish(143).screen


def test_a_launcher_that_was_frozen_learns_why_its_hosts_left(sshd, run_spec):
    run = run_spec(WAITING, prefix=sshd.prefix, timeouts={"heartbeat": 3}, **sshd.settings())
    run.expect(r"\| up", 2)
    run.process.send_signal(signal.SIGSTOP)
    eventually(lambda: not any(map(sshd.strays, sshd.hosts)))
    run.process.send_signal(signal.SIGCONT)
    assert "If the launcher's program was paused" in run.finish(1).screen


def test_a_run_whose_files_cannot_come_back_has_failed(sshd, run_spec, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/files").touch()
    settings = {**sshd.settings(copy=True), "hosts": ["a"]}
    run = run_spec(STARTED, "--run-dir", "run", prefix=sshd.prefix, **settings)
    assert "Root cause: Not all that the tasks wrote on " in run.finish(1).screen
