"""Hosts with less than usual. The limit on open files is in test_starting.py."""

import subprocess

import pytest
from compiling import compile_library
from network import Network, require
from programs import TFCLUSTER

# It may read, since Python and the tests' folders can be in root's home. It has no other right.
NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
NOBODY += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
NOBODY += ["--securebits=+no_setuid_fixup"]
USE_EVERYTHING = """
    import tfcluster
    task = tfcluster.current_task()
    large = task.variable("large", shape=1_000_000, dtype="float32")
    with task.lock("l"):
        large.assign_add(1)
    task.barrier("added").wait()
    print("sum", int(large.read().sum()), "tfcluster-window" in open("/proc/self/maps").read())
"""
DRAW = """
    import matplotlib.pyplot
    matplotlib.pyplot.figure().savefig(os.devnull, format="png")
"""
# As on a kernel that was started with ipv6.disable=1.
NO_IPV6_SOCKETS = """
    #include <errno.h>
    #include <sys/socket.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    int socket(int family, int type, int protocol) {
        if (family != AF_INET6) return syscall(SYS_socket, family, type, protocol);
        errno = EAFNOSUPPORT;
        return -1;
    }
"""


def on_a_disk(folder, options, first="true"):
    """Goes before a command, which runs in `folder` and finds a small disk of its own there."""
    require("mount")
    folder.mkdir()
    enter = f'mount -t tmpfs -o {options} disk "$0" && cd "$0" && {{ {first}; exec "$@"; }}'
    return ["unshare", "--mount", "sh", "-c", enter, folder]


def test_a_plain_user_without_ipv6_addresses_in_a_long_path_with_spaces(program, script, tmp_path):
    require("setpriv")
    folder = tmp_path.joinpath(*['it\'s a "long" name, é $x ' * 8 + "!"] * 4)
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    script(DRAW + USE_EVERYTHING)
    (tmp_path / "script.py").rename(folder / "my script.py")
    args = ["--ps", "1", "--workers", "2", "--preload", "--set", "checkpoint.dir=my saves"]
    switch_off = "echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6 || true"
    with Network([]) as network:
        subprocess.run([*network.launcher.enter, "sh", "-c", switch_off], check=True)
        argv = [*network.launcher.enter, *NOBODY, *TFCLUSTER, "run", *args]
        env = {"HOME": "/nonexistent", "TMPDIR": str(folder), "TEST_FULL_IMPORT": "1"}
        run = program(*argv, "--", "python", "my script.py", folder=folder, env=env)
        run.finish(seconds=200)
    assert run.lines_of("worker:1")[-1] == "sum 2000000 True"
    assert "Warning" not in run.screen
    assert "Traceback" not in run.screen
    assert not list(folder.glob("matplotlib-*"))
    assert (folder / "my saves/ckpt-1").stat().st_uid == 65534


def test_without_ipv6_sockets_a_cluster_works_until_its_checkpoint_finds_the_disk_full(
    program, script, tmp_path
):
    disk = on_a_disk(tmp_path / "disk", "size=1m")
    library = tmp_path / "no_ipv6.so"
    compile_library(NO_IPV6_SOCKETS, library)
    script(USE_EVERYTHING)
    args = ["--ps", "1", "--preload", "--set", "checkpoint.dir=saves"]
    args += ["--", "python", "../script.py"]
    run = program(*disk, *TFCLUSTER, "run", *args, env={"LD_PRELOAD": str(library)})
    run.finish(1, seconds=200)
    assert run.lines_of("worker:0")[-1] == "sum 1000000 True"
    assert "tie the cluster's ports" not in run.screen
    assert f"could not save to {tmp_path}/disk/saves: No space left on device." in run.screen


@pytest.mark.parametrize("first", ["true", "head -c 64k /dev/zero > filler"], ids=["fills", "full"])
def test_a_full_disk_costs_the_logs_and_not_the_run(program, tmp_path, first):
    disk = on_a_disk(tmp_path / "disk", "size=64k", first)
    run = program(*disk, *TFCLUSTER, "run", "--", "seq", "100000").finish()
    assert run.lines_of("worker:0")[-1] == "100000"
    assert run.screen.count("are incomplete: No space left on device") == 1
    assert "summary.json could not be written: No space left on device" in run.screen


@pytest.mark.parametrize(
    ("options", "user", "cause"),
    [
        ("ro", [], "Read-only file system"),
        ("mode=755", NOBODY, "Permission denied"),
        ("nr_inodes=1", [], "No space left on device"),
    ],
    ids=["read-only", "someone else's", "no inodes"],
)
def test_a_working_folder_that_cannot_be_written_is_named(program, tmp_path, options, user, cause):
    require("setpriv")
    run = [*on_a_disk(tmp_path / "disk", options), *user, *TFCLUSTER, "run"]
    screen = program(*run, "--", "echo", "fine").finish(2).screen
    assert f"cannot be made: {cause}. Choose another with --run-dir." in screen


def test_the_advice_for_such_a_folder_works(program, tmp_path):
    require("setpriv")
    run = [*on_a_disk(tmp_path / "disk", "ro,mode=755,nr_inodes=1"), *NOBODY, *TFCLUSTER, "run"]
    (tmp_path / "out").mkdir()
    (tmp_path / "out").chmod(0o777)
    elsewhere = program(*run, "--run-dir", tmp_path / "out", "--", "echo", "fine").finish()
    assert elsewhere.lines_of("worker:0") == ["fine"]
