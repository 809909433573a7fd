"""Placement, the options under `ssh`, and the user's own ssh setup, against real sshd."""

import json
import re
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from backends.hostile import HOSTILE
from backends.services import eventually
from job_control import AS_A_JOB, launcher_of
from programs import ROOT
from waiting import TIMEOUT, until

from tfcluster.errors import SpecError
from tfcluster.spec import load_spec, place_tasks

WHERE = ["sh", "-c", "echo $(hostname) {address}"]


@pytest.fixture
def run_ssh(sshd, run_spec):
    def run(jobs, ssh=None, **settings):
        return run_spec(jobs, prefix=sshd.prefix, **{**sshd.settings(**ssh or {}), **settings})

    return run


@pytest.fixture
def outputs(sshd, tmp_path, monkeypatch):
    """Runs a spec from this process, and returns what each task printed."""
    monkeypatch.chdir(tmp_path)

    def outputs(jobs, ssh=None, **settings):
        with sshd.launch(jobs=jobs, **{**sshd.settings(**ssh or {}), **settings}) as cluster:
            cluster.wait(TIMEOUT)
        return [task.logs() for task in cluster]

    return outputs


def workers(command=WHERE, replicas=1, **job):
    return {"worker": {"replicas": replicas, "command": command, **job}}


def places(outputs):
    """The host and the address without its port, of each task that ran WHERE."""
    return [re.fullmatch(r"(\w+) (\S+):\d+\n?", output).groups() for output in outputs]


def with_config(sshd, folder, lines):
    (folder / "config").write_text(f"{lines}\nHost *\n{sshd.config.read_text()}")
    return {"args": ["-F", "config"]}


def test_a_hostfile_fills_its_slots_and_a_job_may_have_hosts_of_its_own(sshd, outputs, tmp_path):
    (tmp_path / "hostfile").write_text("# rack 1\nb slots=2\nroot@a slots=2\n")
    jobs = {
        **workers(replicas=3),
        "chief": {"command": WHERE, "hosts": [sshd.network["c"].address]},
    }
    assert [host for host, _ in places(outputs(jobs, hosts="hostfile"))] == ["b", "b", "a", "c"]
    sshd.assert_idle()


def test_the_manuals_spec_and_hostfile_place_tasks_as_it_says(tmp_path):
    blocks = re.findall(r"(?ms)^```\w*\n(.*?)^```", (ROOT / "docs/hosts.md").read_text())
    for name, text in zip(("spec.yaml", "hostfile"), blocks, strict=False):
        (tmp_path / name).write_text(text)
    for overrides, expected in [([], "abc"), (["hosts=hostfile", "jobs.worker=7"], "aabbbbcc")]:
        spec = load_spec(tmp_path / "spec.yaml", overrides=overrides)
        assert "".join(place_tasks(spec).values()) == expected


def test_hosts_are_contacted_in_parallel(sshd, outputs, tmp_path):
    meet = f"cd {tmp_path}; touch $HOSTNAME; until [ -e a -a -e b ]; do sleep 0.05; done"
    for host in sshd.hosts:
        (sshd.home(host) / ".bashrc").write_text(meet)
    assert len(places(outputs(workers(replicas=2)))) == 2


def test_a_port_is_held_on_its_tasks_own_host(sshd, run_ssh, program):
    run = run_ssh(workers(["sh", "-c", "echo up; exec sleep 600"], 2, ports=[5000, 5000]))
    run.expect(r"\| up", 2)
    bind = [sys.executable, "-c", "import socket; socket.socket().bind(('', 5000))"]
    for host, code in zip((*sshd.hosts, sshd.network.launcher), (1, 1, 0, 0), strict=True):
        program(*host.enter, *bind).finish(code)


def test_a_cluster_on_one_host_stays_on_its_loopback_and_gets_no_notice(run_ssh):
    run = run_ssh(workers(replicas=2), hosts=["b"]).finish()
    assert places(run.lines_of("worker:0") + run.lines_of("worker:1")) == [("b", "127.0.0.1")] * 2
    assert "no authentication" not in run.screen


def test_the_address_may_be_an_interface_a_subnet_or_a_name(sshd, outputs):
    a, b, _ = sshd.hosts
    b.configure("ip", ["address replace 192.0.2.130/24 dev wire"])
    try:
        address = {"a": "wire", "b": "192.0.2.128/25", "c": "{host}"}
        found = places(outputs(workers(replicas=3), {"address": address}))
        assert found == [("a", a.address), ("b", "192.0.2.130"), ("c", "c")]
    finally:
        b.configure("ip", ["address delete 192.0.2.130/24 dev wire"])
    message = rf'On a: The address "ib0" is no interface.* wire \({a.address}\)'
    with pytest.raises(SpecError, match=message):
        outputs(workers(), {"address": "ib0"})


def test_the_interpreter_may_be_in_each_hosts_home_under_any_name(sshd, outputs):
    name = "my 'py\"thon $HOME"
    for host in sshd.hosts:
        python = sshd.home(host) / name
        python.write_text(f'#!/bin/sh\nVIA={host.name} exec {sys.executable} "$@"')
        python.chmod(0o755)
    assert outputs(workers(["sh", "-c", "echo $VIA"], 2), {"python": f"~/{name}"}) == ["a\n", "b\n"]


def test_aliases_and_jump_hosts_apply(sshd, outputs, tmp_path):
    _, b, c = sshd.hosts
    for host in (b, c):
        sshd.network.block(host, 22, sshd.network.launcher, "reject")
    ssh = with_config(sshd, tmp_path, "Host inner\nHostName b\nHost inner c\nProxyJump a")
    found = places(outputs(workers(replicas=2), ssh, hosts=["inner", "c"]))
    assert found == [("b", b.address), ("c", c.address)]
    sshd.assert_idle()


def test_a_key_that_only_the_users_agent_has_is_used(sshd, outputs, program, tmp_path):
    agent = sshd.private(sshd.hosts[0]) / "agent"
    program("ssh-agent", "-D", "-a", agent)
    until(agent.exists)
    program("ssh-add", sshd.folder / "user.key", env={"SSH_AUTH_SOCK": str(agent)}).finish()
    config = sshd.config.read_text().replace("user.key", "user.key.pub")
    (tmp_path / "config").write_text(config.replace("IdentityAgent none", f"IdentityAgent {agent}"))
    assert len(places(outputs(workers(), {"args": ["-F", "config"]}))) == 1


def test_the_launchers_environment_stays_here(outputs):
    jobs = workers(["sh", "-c", "echo ${HERE:-unset} $THERE"])
    assert outputs(jobs, env={"THERE": "set"}, environ={"HERE": "set"}) == ["unset set\n"]


def test_a_login_that_a_busy_server_drops_is_tried_again(sshd, outputs, tmp_path):
    proxy = "sh -c 'if [ -e dropped ]; then exec ssh -F config -W b:22 a; else touch dropped; fi'"
    ssh = with_config(sshd, tmp_path, f"Host b\nProxyCommand {proxy}")
    assert outputs(workers("hostname"), ssh, hosts=["b"]) == ["b\n"]
    assert (tmp_path / "dropped").exists()


def test_a_suspended_launcher_is_not_taken_for_a_lost_one(sshd, run_spec):
    jobs = workers(["sh", "-c", "echo up; exec sleep 600"], 1)
    settings = {**sshd.settings(), "timeouts": {"heartbeat": 2}}
    run = run_spec(jobs, prefix=[*AS_A_JOB, *sshd.prefix], **settings)
    run.expect(r"\| up")
    launcher = launcher_of(run)
    launcher.send_signal(signal.SIGTSTP)
    until(lambda: launcher.status() == psutil.STATUS_STOPPED)
    time.sleep(3)  # the pause itself, which outlasts the heartbeat
    assert "sleep 600" in sshd.strays()
    launcher.resume()
    launcher.terminate()
    assert "Lost" not in run.finish(143).screen


def test_a_config_for_interactive_use_and_a_chatty_login_do_no_harm(sshd, run_ssh, tmp_path):
    chatter = r"head -c 300000 /dev/urandom | tee /dev/stderr; printf 'no newline \0\377'"
    for host in sshd.hosts:
        (sshd.home(host) / ".bashrc").write_text(chatter)
    lines = ["RequestTTY force", "RemoteCommand tmux", "ControlMaster auto", "ControlPersist 600"]
    lines += [f"ControlPath {sshd.folder}/master-%h", "PermitLocalCommand yes", "LocalCommand date"]
    lines += ["LocalForward 6006 localhost:6006", "ExitOnForwardFailure yes"]
    lines += ["StdinNull yes", "ForkAfterAuthentication yes", "SessionType none"]
    run = run_ssh(workers(replicas=2), with_config(sshd, tmp_path, "\n".join(lines))).finish()
    assert len(places(run.lines_of("worker:0") + run.lines_of("worker:1"))) == 2
    assert "no newline" not in run.screen
    sshd.assert_idle()


@pytest.mark.parametrize("host", ["-oProxyCommand=touch pwned", "a;touch pwned", "$(touch pwned)"])
def test_a_host_is_never_an_option_or_a_command(outputs, tmp_path, host):
    with pytest.raises(SpecError, match="cannot name a host"):
        outputs(workers(), hosts=[host])
    assert not (tmp_path / "pwned").exists()


@pytest.fixture
def project(tmp_path):
    """A workdir whose script lists the files beside it, and writes one."""
    folder = tmp_path / "project"
    for name in (".git", ".tfcluster", "__pycache__", "env"):
        (folder / name).mkdir(parents=True)
    (folder / "env/pyvenv.cfg").touch()
    for name in HOSTILE:
        (folder / name.replace("/", "")).write_text(name)
    (folder / "list.py").write_text(
        "import json, os, socket\n"
        "print(json.dumps([os.getcwd(), sorted(os.listdir())]))\n"
        "open('result', 'w').write(socket.gethostname())\n"
    )
    return folder


def test_a_temporary_copy_of_the_workdir_is_removed_and_its_results_kept(run_ssh, project):
    run = run_ssh(workers("python list.py", 2), {"copy": True}, workdir="project").finish()
    for index, host in enumerate("ab"):
        folder, files = json.loads(run.log(f"worker:{index}"))
        assert files == sorted([*HOSTILE, "list.py"])
        assert not Path(folder).exists()
        (result,) = run.folder.glob(f".tfcluster/runs/*/files/{host}/*")
        assert (result.name, result.read_text()) == ("result", host)
    assert not (project / "result").exists()


def test_a_copy_into_a_named_workdir_stays(sshd, outputs, project):
    ssh = {"copy": True, "workdir": "~/deep/my $work"}
    outputs(workers("python list.py", 2), ssh, workdir="project")
    for host in sshd.hosts[:2]:
        there = sshd.home(host) / "deep/my $work"
        assert (there / "result").read_text() == host.name
        assert [(there / name).read_bytes() for name in HOSTILE] == [*map(str.encode, HOSTILE)]


def test_a_killed_launcher_leaves_no_copy(sshd, run_ssh, project):
    jobs = workers(["sh", "-c", "echo in $PWD; exec sleep 600"])
    run = run_ssh(jobs, {"copy": True}, workdir="project")
    folders = run.expect(r"\| in (.*)\n")
    run.process.kill()
    eventually(lambda: not sshd.processes(), explain=sshd.strays)
    assert [folder for folder in folders if Path(folder).exists()] == []
