"""A server that did as it was asked, and whose answer came after the session's own timeout."""

import contextlib
import socket
import threading

import pytest
from sync.harness import outcome

from tfcluster.errors import PeerLost
from tfcluster.sync import SharedState


class Proxy:
    """Leads to a server, and can hold back its answers."""

    def __init__(self, address):
        host, port = address.split(":")
        self._there = host, int(port)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.answering = threading.Event()
        self.answering.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                server = socket.create_connection(self._there)
                for ends in (client, server, lambda: None), (server, client, self.answering.wait):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink, wait):
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                wait()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def cut_short(start):
    """A client whose call failed while it sent the server the graph of a new kind of step."""

    def connect(task, address):
        state = SharedState({"ps:0": address}, task.name)
        task.servers = state._open().servers
        task.servers.home._timeout = 1
        task.counter = state.variable("counter", 0)
        task.counter.assign_add(1)

    def fail(task):
        saved, task.servers.timeout = task.servers.timeout, 0
        error = outcome(task, lambda task: task.counter.read())
        task.servers.timeout = saved
        return error

    cluster = start(worker=1)
    (client,) = cluster.clients
    client.run(lambda task: task.state.variables())  # the server is up
    proxy = Proxy(cluster["ps:0"].address)
    client.run(connect, proxy.address)
    proxy.answering.clear()
    assert isinstance(client.run(fail), PeerLost)
    proxy.answering.set()
    yield cluster
    proxy.listener.shutdown(socket.SHUT_RDWR)
    proxy.listener.close()


def use(task):
    task.counter.assign_add(1)
    return int(task.counter.fetch_add(1)), int(task.counter.read())


def test_the_server_is_usable_again_once_it_answers(cut_short):
    assert cut_short.run(use) == [(2, 3)]


def test_a_restart_right_after_the_old_session_failed_is_noticed(cut_short):
    def lose_sync(task):
        task.servers.home._out_of_sync = True  # as by the last answer of the old server

    cut_short.run(lose_sync)
    cut_short["ps:0"].restart()
    cut_short.run(lambda task: SharedState(task.state.servers, task.name).held_bytes())
    (error,) = cut_short.run(outcome, use)
    assert isinstance(error, PeerLost)
    assert "was restarted" in str(error)
