"""Many logins through one jump host, whose sshd refuses an address after a few have failed."""

import re
import subprocess

import pytest
from backends.sshd import RecentSshd

from tfcluster.backends.ssh import OpenSsh
from tfcluster.spec import spec_from_dict

NODES = [f"node{number}" for number in range(8)]


@pytest.fixture
def recent():
    """One for each test, since sshd remembers."""
    with RecentSshd.running() as service:
        yield service


@pytest.fixture
def run_behind_a(recent, run_spec, tmp_path):
    def run(config="", nodes=NODES, args=()):
        (tmp_path / "config").write_text(
            f"{config}\nHost node*\nHostName b\nProxyJump a\nHost *\n{recent.config.read_text()}"
        )
        settings = {**recent.settings(args=["-F", "config", *args]), "hosts": nodes}
        jobs = {"worker": {"replicas": len(nodes), "command": "true"}}
        return run_spec(jobs, prefix=recent.prefix, **settings)

    return run


def log_in(sshd, *options):
    argv = [*sshd.prefix, "ssh", *options, *sshd.args, "-oBatchMode=yes", "a", "true"]
    return subprocess.run(argv, capture_output=True, timeout=60).returncode == 0


def test_a_bad_key_is_named_and_does_not_lock_the_user_out(recent, run_behind_a):
    screen = run_behind_a("Host a\nUser nobody-there").finish(1).screen
    assert re.search(r"On node\d: Its jump host or proxy failed. It refused your key", screen)
    assert re.search(r"It was not tried, since it is behind the same jump host as node\d", screen)
    assert log_in(recent)


def test_a_lock_out_is_not_taken_for_a_host_that_is_down(recent, run_behind_a):
    for _ in range(5):
        log_in(recent, "-lnobody-there")
    screen = run_behind_a().finish(1).screen
    assert re.search(r"Its jump host .* after failed logins .*PerSourcePenalties", screen)
    assert "unreachable" not in screen


def test_after_the_first_login_the_others_go_together(recent, run_behind_a, tmp_path):
    (tmp_path / "logins").mkdir()
    (recent.home(recent.network["b"]) / ".bashrc").write_text(
        f"cd {tmp_path}/logins; touch $$; while [ $(ls | wc -l) = 2 ]; do sleep 0.05; done"
    )
    run_behind_a(nodes=NODES[:3]).finish()


def test_options_that_take_the_input_or_output_do_not_apply(recent, run_behind_a):
    config = "StdinNull yes\nForkAfterAuthentication yes\nSessionType none"
    args = ["-oStdinNull=yes", "-o", "ForkAfterAuthentication yes", "-oSessionType=subsystem"]
    run_behind_a(config, NODES[:1], args).finish()
    recent.assert_idle()


class OldClient:
    def ask(self, argv, timeout, then):
        then("user me\nrequesttty false\n")


def test_an_old_client_gets_no_keyword_that_it_would_refuse():
    ssh = OpenSsh(spec_from_dict({"jobs": {"worker": 1}, "backend": "ssh", "hosts": ["a"]}))
    ssh.prepare("a", OldClient(), lambda _: None)
    assert not re.search("StdinNull|ForkAfter|SessionType", " ".join(ssh.command("a")))
