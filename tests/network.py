"""Hosts in network namespaces, joined by a bridge, with no route to anywhere else.

    with Network(["a", "b"]) as network:
        a, b = network.hosts
        program(*network.launcher.enter, "tfcluster", ...)

A namespace has no name. A process holds it, and ends with the test's own process, so even a killed
test leaves nothing in the machine's namespace.
"""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tfcluster.system.processes import is_alive, kill_all

SUBNET = "192.0.2"  # reserved for documentation
_SET_NAME_AND_MOUNTS = """
    set -e
    hostname "$1"; shift
    while [ "$1" != -- ]; do mount --no-mtab --bind "$1" "$2"; shift 2; done; shift
    exec "$@"
"""


def require(*programs):
    """Skips the test without root or one of these programs, except in CI, where it must run."""
    missing = [name for name in ("ip", "nsenter", "unshare", *programs) if not shutil.which(name)]
    if os.geteuid():
        missing.insert(0, "root")
    if missing:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"hosts in network namespaces take {', '.join(missing)}")


class Host:
    """`enter` goes before a command, to run it on this host's network."""

    def __init__(self, name, address, hosts_file):
        self.name, self.address, self._hosts_file = name, address, hosts_file
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._holder.stdout.readline(), "could not make a network namespace"
        self.pid = self._holder.pid
        # While this is open, no other namespace can get the same number, even if the holder dies.
        self._namespace_fd = os.open(f"/proc/{self.pid}/ns/net", os.O_RDONLY)
        self.namespace = os.readlink(f"/proc/self/fd/{self._namespace_fd}")
        assert self.namespace != _namespace_of(os.getpid()), "all that runs in it will be killed"
        self.enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def enter_named(self, mounts=None):
        """Like `enter`, and the command has this host's name and an /etc/hosts with every host.

        `mounts` maps more paths to the files or folders that it is to see there.
        """
        mounts = {"/etc/hosts": self._hosts_file, **(mounts or {})}
        pairs = [str(path) for target, source in mounts.items() for path in (source, target)]
        private = ["unshare", "--mount", "--uts", "sh", "-c", _SET_NAME_AND_MOUNTS, "sh"]
        return [*self.enter, *private, self.name, *pairs, "--"]

    def processes(self):
        """Everything that runs on this host, however it got there."""
        return processes_on([self])

    def process(self, pid):
        """The process here that knows itself by this pid. A Slurm node has pids of its own."""
        (process,) = [each for each in self.processes() if _own_pid(each.pid) == pid]
        return process

    def configure(self, tool, lines):
        argv = {"ip": ["ip", "-batch", "-"], "nft": ["nft", "-f", "-"]}[tool]
        subprocess.run([*self.enter, *argv], input="\n".join([*lines, ""]), text=True, check=True)

    def close(self):
        kill_all(self.processes)
        self._holder.kill()
        self._holder.communicate()
        os.close(self._namespace_fd)


class Network:
    """`hosts` have these names, and `launcher` is one more host, which also holds the bridge."""

    def __init__(self, names):
        require()
        self._names, self._filtered = list(names), set()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tfcluster-test-"))
            self.hosts_file = Path(folder, "hosts")

            def add(name, number):
                host = Host(name, f"{SUBNET}.{number}", self.hosts_file)
                return stack.enter_context(contextlib.closing(host))

            self.launcher = add("launcher", 254)
            self.hosts = [add(name, number) for number, name in enumerate(self._names, 1)]
            entries = [f"{host.address} {host.name}\n" for host in (self.launcher, *self.hosts)]
            self.hosts_file.write_text("127.0.0.1 localhost\n" + "".join(entries))
            self._wire()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._cleanup.close()

    def __getitem__(self, name):
        return self.hosts[self._names.index(name)]

    def cut_off(self, host):
        """Drops all that passes between this host and the others, with no error on either side."""
        self._filter(host, "input", "iifname wire drop")
        self._filter(host, "output", "oifname wire drop")

    def block(self, host, ports="1024-65535", source=None, verdict="drop"):
        """A firewall on this host, against new connections from `source`, or from every host."""
        origin = f"ip saddr {source.address}" if source else ""
        is_new = "tcp flags & (syn | ack) == syn"
        self._filter(host, "input", f"iifname wire {origin} tcp dport {ports} {is_new} {verdict}")

    def heal(self):
        while self._filtered:
            self._filtered.pop().configure("nft", ["delete table inet faults"])

    def _filter(self, host, hook, rule):
        require("nft")
        chain = f"chain {hook} {{ type filter hook {hook} priority 0; {rule}; }}"
        host.configure("nft", ["table inet faults {", chain, "}"])
        self._filtered.add(host)

    def _wire(self):
        lines = ["link add wire type bridge"]
        for number, host in enumerate(self.hosts):
            lines += [f"link add port{number} type veth peer name wire netns {host.pid}"]
            lines += [f"link set port{number} master wire up"]
        self.launcher.configure("ip", lines)
        for host in (self.launcher, *self.hosts):
            address = f"address add {host.address}/24 dev wire"
            host.configure("ip", [address, "link set wire up", "link set lo up"])


def processes_on(hosts):
    namespaces, holders = {host.namespace for host in hosts}, {host.pid for host in hosts}
    found = []
    for pid in psutil.pids():
        if pid not in holders and _namespace_of(pid) in namespaces:
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(pid))
    # Asked again, since a pid may have passed to another process in between.
    return [each for each in found if _namespace_of(each.pid) in namespaces and is_alive(each)]


def _own_pid(pid):
    try:
        return int(re.search(r"(?m)^NSpid:.*\s(\d+)$", Path(f"/proc/{pid}/status").read_text())[1])
    except OSError:
        return None


def _namespace_of(pid):
    try:
        return os.readlink(f"/proc/{pid}/ns/net")
    except OSError:
        return None
