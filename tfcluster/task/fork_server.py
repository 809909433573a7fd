"""Imports TensorFlow once and forks tasks from that: `python -m tfcluster.task.fork_server FD`.

It must never run an op. TensorFlow starts its threads at the first one, and a child would have
their locks and none of the threads.
"""

import atexit
import contextlib
import os
import select
import shutil
import signal
import socket
import sys

import threadpoolctl

from tfcluster.protocol.messages import Exited, Fork, Ready, Started
from tfcluster.protocol.wire.blocking_channel import BlockingChannel
from tfcluster.system.imports import import_deep, lasting_imports
from tfcluster.system.linux import die_with
from tfcluster.system.processes import peak_memory
from tfcluster.system.signals import outlive_warnings, reset_warning_handlers
from tfcluster.task import preloaded, probe, resident


def main() -> None:
    outlive_warnings()
    # A scheduler may send SIGTERM to every process of a job. Dying of it would kill the tasks at
    # once, without their grace period.
    signal.signal(signal.SIGTERM, lambda *_: None)
    agent = BlockingChannel(socket.socket(fileno=int(sys.argv[1])))
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # the folder that tfcluster was found in
    before = dict(os.environ)
    with lasting_imports():
        import_deep("tensorflow")
        for module in os.environ.get("TFCLUSTER_IMPORTS", "").split():
            with contextlib.suppress(Exception):  # a task that needs it will get the error itself
                import_deep(module)
        thread_pools = threadpoolctl.ThreadpoolController()
    set_by_import = {name: value for name, value in os.environ.items() if before.get(name) != value}
    if folder := set_by_import.pop("MPLCONFIGDIR", None):
        # Keras imports matplotlib, which for a user without a home makes a folder and removes it
        # at exit. Every child but the first would fail at that, and a killed one would leave it.
        atexit.unregister(shutil.rmtree)
        shutil.rmtree(folder, ignore_errors=True)

    request = _serve(agent)
    os.environ.clear()
    os.environ.update({**request.env, **set_by_import})
    os.chdir(request.workdir)
    probe.install()
    with contextlib.suppress(ValueError):  # not a plain number
        if (threads := int(os.environ["OMP_NUM_THREADS"])) > 1:
            _raise_thread_limits(thread_pools, threads)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()  # Python's own generator reseeds itself at a fork
    if request.preload:
        reset_warning_handlers()
        preloaded.run(request.preload["kind"], request.preload["target"], request.preload["args"])
    else:
        resident.serve(request.server)


def _raise_thread_limits(pools: threadpoolctl.ThreadpoolController, threads: int) -> None:
    for pool in pools.lib_controllers:
        if f"{pool.internal_api.upper()}_NUM_THREADS" not in os.environ:  # such as OPENBLAS_
            pool.set_num_threads(threads)


def _serve(agent: BlockingChannel) -> Fork:
    """Returns only in a child, which can then end the way any Python program does."""
    children: dict[int, str] = {}
    wake_read, wake_write = os.pipe()
    os.set_blocking(wake_write, False)
    signal.set_wakeup_fd(wake_write, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    poller = select.poll()
    poller.register(wake_read, select.POLLIN)
    poller.register(agent.socket, select.POLLIN)
    parent = os.getpid()
    agent.send(Ready(""))
    while True:
        if any(fd == wake_read for fd, _ in poller.poll()):
            os.read(wake_read, 4096)
            _report_exits(agent, children)
            continue
        _, descriptors, _, _ = socket.recv_fds(agent.socket, 1, 1)
        if not descriptors:
            os._exit(0)
        request = agent.receive()
        assert isinstance(request, Fork)
        # Blocked until the child has restored the default action, or it could ignore a SIGTERM.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            pid = os.fork()
        except OSError as error:
            os.write(descriptors[0], f"tfcluster: could not fork: {error}\n".encode())
            pid = -1
        if pid == 0:
            os.setsid()
            die_with(parent)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.dup2(descriptors[0], 1)
            os.dup2(descriptors[0], 2)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        os.close(descriptors[0])
        if pid == 0:
            agent.close()
            os.close(wake_read)
            os.close(wake_write)
            return request
        if pid > 0:
            children[pid] = request.task
        agent.send(Started(request.task, pid) if pid > 0 else Exited(request.task, 126))


def _report_exits(agent: BlockingChannel, children: dict[int, str]) -> None:
    while children and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
        task = children.pop(ended.si_pid, None)
        code = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
        # Reported before it is reaped, so that the status is not lost if we die in between, and
        # again after, since only reaping gives its peak memory.
        if task:
            agent.send(Exited(task, code))
        usage = os.wait4(ended.si_pid, 0)[2]
        if task:
            agent.send(Exited(task, code, peak_memory(usage)))


if __name__ == "__main__":
    main()
