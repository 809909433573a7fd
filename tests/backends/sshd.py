"""OpenSSH's server on each host of a network. Nothing in ~/.ssh or /etc/ssh is read or written.

A login has a home folder of its own, a folder that only its host sees at
`Sshd.PRIVATE`, and none of the test's environment but `programs.SITE`, as on a real host.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from backends.services import Service
from network import require
from programs import SITE

_SERVER = """\
HostKey {folder}/{host}.key
AuthorizedKeysFile {folder}/user.key.pub
ListenAddress {address}
PermitRootLogin prohibit-password
PermitUserRC no
StrictModes no
UsePAM no
PidFile none
MaxStartups 100
SetEnv PYTHONPATH={site}
Subsystem sftp internal-sftp
"""
_CLIENT = """\
IdentityFile {folder}/user.key
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile {folder}/known_hosts
GlobalKnownHostsFile /dev/null
UpdateHostKeys no
# The default exchange takes ten times the processor time.
KexAlgorithms curve25519-sha256
"""


class Sshd(Service):
    """Run a launcher behind `prefix`, and give its ssh `args`."""

    HOSTS = ("a", "b", "c")
    CLIENTS = ("ssh",)
    HELPERS = ("sshd", "sshd-session", "sshd-auth")
    PRIVATE = Path("/run/private")
    SSHD = "sshd"

    def _set_up(self):
        require(self.SSHD, "ssh", "ssh-keygen", "nft")
        self.config = self.folder / "ssh_config"
        self.config.write_text(_CLIENT.format(folder=self.folder))
        self.args = ["-F", str(self.config)]
        self.new_key("user")
        known = [f"{h.name},{h.address} {self.new_key(h.name)}" for h in self.hosts]
        (self.folder / "known_hosts").write_text("".join(known))
        for host in self.hosts:
            self._serve(host)
        self._wait_until(lambda: self.logs().count("Server listening") == len(self.hosts))

    def settings(self, **options):
        ssh = {"python": sys.executable, "args": self.args, **options}
        return {"backend": "ssh", "hosts": list(self.HOSTS), "ssh": ssh}

    def new_key(self, name):
        """Makes NAME.key in the folder, and returns the public half."""
        path = self.folder / f"{name}.key"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
        return Path(f"{path}.pub").read_text()

    def home(self, host):
        """Its .bashrc runs at each login. It is emptied after each test."""
        return self.folder / host.name / "home"

    def private(self, host):
        """Where the test finds what that host has at PRIVATE. It is emptied after each test."""
        return self.folder / host.name / "run" / self.PRIVATE.name

    def reset(self):
        super().reset()
        for host in self.hosts:
            for folder in (self.home(host), self.private(host)):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)

    def _more_mounts(self, own):
        return {}

    def _serve(self, host):
        own = self.folder / host.name
        for folder in (self.home(host), self.private(host), own / "run/sshd"):
            folder.mkdir(mode=0o755, parents=True)
        (own / "passwd").write_text(
            f"root:x:0:0::{self.home(host)}:/bin/bash\nsshd:x:65534:65534::/run/sshd:/bin/false\n"
        )
        (own / "shadow").write_text("root:*:::::::\n")
        config = own / "sshd_config"
        fields = {"folder": self.folder, "host": host.name, "address": host.address, "site": SITE}
        config.write_text(_SERVER.format(**fields))
        mounts = {"/run": own / "run", "/etc/passwd": own / "passwd", "/etc/shadow": own / "shadow"}
        mounts.update(self._more_mounts(own))
        argv = [*host.enter_named(mounts), shutil.which(self.SSHD), "-D", "-e", "-f", config]
        self._start(f"sshd-{host.name}", argv, {"PATH": os.environ["PATH"]})


class RecentSshd(Sshd):
    """OpenSSH 9.8 or later, which penalizes failed logins. `.ci/run` installs it."""

    _CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    SSHD = str(_CACHE / "tfcluster/openssh/bin/sshd")

    def _set_up(self):
        super()._set_up()
        self.prefix += ["env", f"PATH={Path(self.SSHD).parent}:{os.environ['PATH']}"]

    def _more_mounts(self, own):
        (own / "var/empty").mkdir(mode=0o755, parents=True)  # which this build must find
        return {"/var": own / "var"}
