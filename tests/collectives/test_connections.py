"""Who can join a group, where it listens, and what it sends."""

import json
import os
import socket
import sys

import numpy as np
import psutil
import pytest
from collectives.layouts import add_ranks, assert_next_round_is_clean, launch
from network import Network

import tfcluster
from tfcluster.system.addresses import port_of

MEMBER = """
    import numpy as np, tfcluster
    group = tfcluster.current_task().group()
    try:
        total = group.all_reduce(np.ones(int(sys.argv[1]), "float32"), **json.loads(sys.argv[2]))
        print("total", total.min(), total.max(), "tensorflow" in sys.modules)
    except tfcluster.BarrierBroken as error:
        print(error)
"""


def listening(pid):
    return [c.laddr for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"]


def tf_config(addresses, index):
    config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
    return {"TF_CONFIG": json.dumps(config)}


@pytest.fixture(scope="module")
def network():
    with Network("abc") as network:
        yield network


@pytest.fixture
def start_members(network, program, script):
    """Starts a process with nothing but TF_CONFIG for each letter of the layout, on that host."""

    def start(layout, size=1, secrets=None, **options):
        hosts = [network[name] for name in layout]
        addresses = [f"{host.address}:{2222 + index}" for index, host in enumerate(hosts)]
        return [
            program(
                *[*host.enter, sys.executable, script(MEMBER, f"{index}.py").split()[1]],
                *[size, json.dumps(options)],
                env={**tf_config(addresses, index), "TFCLUSTER_SECRET": secret},
            )
            for index, (host, secret) in enumerate(zip(hosts, secrets or "s" * 9, strict=False))
        ]

    return start


def sent_bytes(host):
    with open(f"/proc/{host.pid}/net/dev") as table:
        return next(int(line.split()[9]) for line in table if "wire:" in line)


@pytest.mark.parametrize(("compression", "payload"), [(None, 10e6), ("bfloat16", 5e6)])
def test_a_host_sends_under_twice_the_payload(network, start_members, compression, payload):
    before = list(map(sent_bytes, network.hosts))
    for member in start_members("aaabcc", size=2_500_000, compression=compression):
        assert member.finish().screen == "total 6.0 6.0 False\n"
    for host, earlier in zip(network.hosts, before, strict=True):
        assert 1.3 < (sent_bytes(host) - earlier) / payload < 1.4  # 2 (3 - 1) / 3


def test_a_task_with_another_secret_is_not_admitted(start_members):
    for member, other in zip(start_members("ab", timeout=2, secrets="xy"), "10", strict=True):
        assert f"worker:{other} did not arrive" in member.finish().screen


def test_without_a_secret_between_hosts_there_is_a_warning(start_members):
    for member in start_members("ab", secrets=["", ""]):
        assert "the same random TFCLUSTER_SECRET" in member.finish().screen
        assert "total 2.0" in member.screen


def test_a_firewall_is_explained(network, start_members):
    network.block(network["a"], verdict="reject")
    try:
        screen = start_members("ab", timeout=2)[1].finish().screen
    finally:
        network.heal()
    assert f"worker:0 could not be reached at {network['a'].address}:3222" in screen


def test_on_one_host_there_is_no_port_and_no_file(tf_cluster_factory):
    with tf_cluster_factory(actor={"replicas": 2, "server": False}) as cluster:
        found = cluster.run(lambda task: task.group("actor").all_gather(task.index), on="actor")
        assert found == [[0, 1]] * 2
        process = psutil.Process(cluster["actor:0"].pid)
        assert listening(process.pid) == []
        shared = [each.path for each in process.memory_maps() if "tfcluster-group" in each.path]
        assert [path.split()[0] for path in shared] == ["/memfd:tfcluster-group"]
        assert all(c.laddr[:1] in "@" for c in process.net_connections("unix"))


def test_a_port_stays_on_loopback_and_stray_bytes_do_no_harm(tf_cluster_factory):
    with launch(tf_cluster_factory, "ab") as cluster:
        (address,) = listening(cluster["worker:0"].pid)
        assert address.ip == "127.0.0.1"
        strangers = [socket.create_connection(tuple(address)) for _ in range(100)]
        for sock, data in zip(
            strangers, [b"GET / HTTP/1.1\r\n\r\n", os.urandom(999)], strict=False
        ):
            sock.sendall(data)
        assert_next_round_is_clean(cluster)
        for sock in strangers:
            sock.close()
        assert "Traceback" not in cluster["worker:0"].logs()


def test_the_spec_fixes_a_port_which_is_held_before_the_task_uses_it(tf_cluster_factory):
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        worker = {"server": False, "group_ports": [port]}
        with pytest.raises(tfcluster.LaunchError, match=rf"port {port}.*`group_ports: auto`"):
            tf_cluster_factory(worker=worker)
    with tf_cluster_factory(worker=worker) as cluster, socket.socket() as thief:
        assert port != port_of(cluster["worker:0"].address)
        with pytest.raises(OSError, match="in use"):
            thief.bind(("127.0.0.1", port))
        assert cluster.run(add_ranks) == [[1]]
        assert [address.port for address in listening(cluster["worker:0"].pid)] == [port]


@pytest.mark.parametrize(
    ("worker", "text"),
    [
        ({"replicas": 2, "group_ports": [2000]}, "lists 1, but replicas is 2"),
        ({"ports": [2000], "group_ports": [2000]}, "2000, which worker:0 has already"),
    ],
)
def test_wrong_group_ports_are_refused(worker, text):
    with pytest.raises(tfcluster.SpecError, match=text):
        tfcluster.launch(worker=worker)


def test_groups_of_other_names_and_members_are_apart(tf_cluster_factory):
    def meet(task):
        pair = task.group(["worker:1", "chief:0"], "pair") if task.rank != 1 else None
        everyone = task.group().all_gather(np.array(task.rank))
        return task.group().members, everyone, pair and (pair.rank, pair.all_reduce(task.rank))

    job = {"server": False}
    with tf_cluster_factory(chief=job, worker={**job, "replicas": 2}) as cluster:
        found = cluster.run(meet, on=["chief", "worker"])
    common = ("chief:0", "worker:0", "worker:1"), [0, 1, 2]
    assert found == [(*common, (0, 2)), (*common, None), (*common, (1, 2))]


def test_a_plain_script_is_a_cluster_of_one(run_python):
    script = """
        import tfcluster
        task = tfcluster.current_task(standalone=True)
        print(task.name, task.is_chief, task.world_size, task.group().all_reduce(2.5, "mean"))
    """
    assert run_python(script).finish().screen == "worker:0 True 1 2.5\n"
