"""The cluster runs in one network namespace without any privilege, and is probed from another."""

import subprocess
import sys

import pytest
from network import Network, require
from waiting import until

CONNECT = "import socket, sys; socket.create_connection((sys.argv[1], sys.argv[2]), 5)"
PORT = """
    config = json.loads(os.environ["TF_CONFIG"])
    port = int(config["cluster"][config["task"]["type"]][config["task"]["index"]].split(":")[1])
"""


@pytest.fixture
def network():
    require("setpriv")
    with Network(["outsider"]) as network:
        yield network


def unprivileged(network):
    return [*network.launcher.enter, "setpriv", "--bounding-set=-all", "--inh-caps=-all"]


def reaches(network, port, from_outside=True):
    source = network["outsider"] if from_outside else network.launcher
    address = network.launcher.address if from_outside else "127.0.0.1"
    command = [*source.enter, sys.executable, "-c", CONNECT, address, str(port)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 or "ConnectionRefusedError" in result.stderr, result.stderr
    return result.returncode == 0


def test_no_tensorflow_server_of_a_cluster_can_be_reached_from_outside(network, run_spec, script):
    command = script("""
        import tensorflow as tf
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        tf.distribute.ParameterServerStrategy(resolver)
        own = socket.create_server(("", 0))
        print("ports", own.getsockname()[1], *sys.argv[1:])
        signal.pause()
    """)
    chief = {"command": command + " {ps_hosts} {worker_hosts} {address}", "preload": True}
    run = run_spec({"chief": chief, "worker": 1, "ps": 1}, prefix=unprivileged(network))
    own, *ports = (word.rpartition(":")[2] for word in run.expect("ports (.*)")[0].split())
    assert reaches(network, own), "the probe must be able to get through"
    assert [reaches(network, port) for port in ports] == [False] * 3
    assert [reaches(network, port, from_outside=False) for port in ports] == [True] * 3
    assert "Warning" not in run.screen


def test_an_early_intruder_is_cut_off_and_a_second_server_guarded(
    network, run_spec, script, program, tmp_path
):
    command = script(
        PORT
        + """
    print("port", port)
    while not os.path.exists("go"):
        time.sleep(0.01)
    with socket.create_server(("", port)) as server:
        print("listening")
        intruder = server.accept()[0]
        print("accepted")
        print("cut off", intruder.recv(1))
    server = socket.create_server(("", port))
    print("listening again")
    signal.pause()
    """
    )
    run = run_spec({"worker": {"command": command}}, prefix=unprivileged(network))
    (port,) = run.expect(r"port (\d+)")
    agent = run.agents()[1]
    agent.suspend()  # which holds open the moment between listening and being guarded
    (tmp_path / "go").touch()
    until(lambda: f":{int(port):04X} 00000000:0000 0A" in open(f"/proc/{agent.pid}/net/tcp").read())  # noqa: SIM115
    stay = (
        CONNECT.replace("socket.create", "s = socket.create")
        + "; print('in', flush=True); s.settimeout(None); s.recv(1)"
    )
    outside, address = network["outsider"].enter, network.launcher.address
    intruder = program(*outside, sys.executable, "-c", stay, address, port)
    intruder.expect("in")
    agent.resume()
    intruder.finish()
    run.expect("listening again")
    until(lambda: not reaches(network, port))


def test_a_refusal_is_warned_of_once(network, run_spec, script):
    command = script(
        PORT
        + """
    import ctypes
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # not dumpable, so nobody may take its descriptors
    server = socket.create_server(("", port))
    time.sleep(1)
    """
    )
    jobs = {"worker": {"replicas": 3, "command": command}}
    screen = run_spec(jobs, prefix=unprivileged(network)).finish().screen
    assert screen.count("Warning: This system would not tie the cluster's ports to loopback") == 1


def test_the_launching_process_coordinates_and_its_own_server_is_guarded(network, program, script):
    command = script("""
        import psutil, tensorflow as tf, tfcluster
        assert tf.add(1, 1) == 2  # this process can no longer fork TensorFlow
        with tfcluster.launch(ps=1, worker=2) as cluster:
            strategy = tf.distribute.ParameterServerStrategy(cluster.resolver())
            coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
            with strategy.scope():
                count = tf.Variable(0)
            step = tf.function(lambda: count.assign_add(1))
            for _ in range(10):
                coordinator.schedule(step)
            coordinator.join()
            (port,) = [c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"]
            print("counted", int(count), count.device, "port", port, flush=True)
            sys.stdin.read()
    """)  # noqa: E501
    argv = [*unprivileged(network), sys.executable, command.split()[1]]
    owner = program(*argv, stdin=subprocess.PIPE, env={"http_proxy": "http://127.0.0.1:1"})
    (port,) = owner.expect(r"counted 10 /job:ps\S+ port (\d+)")
    assert not reaches(network, port)
    assert reaches(network, port, from_outside=False)
    owner.process.stdin.close()
    owner.finish()
