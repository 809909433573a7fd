"""Forks pods from one import of TensorFlow, which is most of what a pod costs.

It reads a JSON request a line. Each pod gets the namespaces that `unshare` gives a fresh one.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

NET, PID, MOUNTS = 0x40000000, 0x20000000, 0x20000


def call_libc(name, *args):
    """Raises on failure, or the mounts below would replace the machine's own /proc and hosts."""
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args):
        raise OSError(ctypes.get_errno(), f"{name} failed")


def be_pod(request):
    call_libc("setns", os.open(request["network"], os.O_RDONLY), NET)
    call_libc("unshare", PID)
    if first := os.fork():
        Path(request["pid"]).write_text(str(first))
        code = os.waitstatus_to_exitcode(os.waitpid(first, 0)[1])
        Path(request["code"]).write_text(str(code if code >= 0 else 128 - code))
        return
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    call_libc("unshare", MOUNTS)
    mounts = 'mount --make-rprivate / && mount -nt proc proc /proc && mount -nB "$0" /etc/hosts'
    subprocess.run(["sh", "-c", mounts, request["hosts"]], check=True)
    os.chdir(request["workdir"])
    os.environ.clear()
    os.environ.update(request["env"])
    python, flag, *sys.argv = request["argv"]
    assert (python, flag) == ("python", "-m")
    runpy.run_module(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).parents[1] / "site/sitecustomize.py"))  # which -I ignores
    importlib.import_module("tensorflow")
    for module in ("kubernetes.runtime.launcher", "kubernetes.runtime.pod", "sync.rpc.link"):
        importlib.import_module(f"tfcluster.{module}")
    importlib.import_module("tfcluster.spec").spec_from_dict({"jobs": {"ps": 1}})  # builds a schema
    gc.freeze()
    print("ready", flush=True)
    for line in sys.stdin:
        if not os.fork():
            try:
                be_pod(json.loads(line))
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(1)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)
