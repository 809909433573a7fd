import errno
import json
import re
import resource
import socket

import pytest
from fake_nvml import gpu
from programs import TFCLUSTER

from tfcluster import doctor
from tfcluster.doctor import gpus, limits, network, trial, versions
from tfcluster.system import cgroups, loopback

CHECKS = ["versions", "cluster", "shared memory", "loopback guard", "proxy"]
CHECKS += ["open files", "threads", "memory", "GPUs"]
PROXIES = ["grpc_proxy", "https_proxy", "http_proxy", "no_grpc_proxy", "no_proxy"]


@pytest.fixture
def environment(monkeypatch):
    """Sets variables of this process, which has no proxy and no choice of GPUs otherwise."""
    for name in (*PROXIES, "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    return lambda variables: [monkeypatch.setenv(*pair) for pair in variables.items()]


def with_tensorflow(folder, source):
    (folder / "site").mkdir()
    (folder / "site/tensorflow.py").write_text(source)
    return {"PYTHONPATH": str(folder / "site")}


def test_warnings_alone_exit_0_and_nothing_reaches_the_proxy(
    program, environment, gpu_host, tmp_path
):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://me:secret@127.0.0.1:{proxy.getsockname()[1]}"
        argv = [*TFCLUSTER, "doctor", "--json", "--timeout", "200"]
        run = program(*argv, env=gpu_host(http_proxy=address), preexec_fn=few_files).finish(0, 200)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    found = {finding["check"]: finding for finding in json.loads(run.screen)["findings"]}
    assert list(found) == CHECKS
    assert {found[check]["level"] for check in CHECKS[:4]} == {"ok"}
    for check, cure in [("proxy", "grpc_proxy="), ("open files", "nofile"), ("GPUs", "nvidia-smi")]:
        assert (found[check]["level"], cure in found[check]["advice"]) == ("warning", True)
    assert "secret" not in run.screen
    assert [path.name for path in tmp_path.iterdir() if "screen" not in path.name] == []


def test_a_broken_tensorflow_is_a_problem_and_the_other_checks_go_on(program, gpu_host, tmp_path):
    broken = with_tensorflow(tmp_path, "raise ImportError('libtensorflow_cc.so is missing')")
    screen = program(*TFCLUSTER, "doctor", env=gpu_host(gpu(1, 12), **broken)).finish(1).screen
    for text in [
        "problem  cluster ",
        "ImportError: libtensorflow_cc.so is missing",
        "To do: TensorFlow cannot be imported",
        "skipped  shared memory",
        "ok       loopback guard",
        "GPU 0: T4, 12.0 GB free",
        "Problems: 1.",
    ]:
        assert text in screen


@pytest.mark.parametrize(
    ("source", "timeout", "text", "advice"),
    [
        ("import os; os.kill(os.getpid(), 9)", 60, "SIGKILL", "Reinstall"),
        ("import time; time.sleep(600)", 1, "ps:0", "--timeout"),
    ],
    ids=["crash", "hang"],
)
def test_an_import_that_crashes_or_hangs(environment, tmp_path, source, timeout, text, advice):
    environment(with_tensorflow(tmp_path, source))
    finding = trial.Trial(timeout).check_cluster()
    assert (finding.level, text in finding.text) == ("problem", True), finding
    assert advice in finding.advice


def test_a_check_that_raises_is_a_finding(monkeypatch):
    monkeypatch.setattr(doctor, "check_versions", lambda: 1 / 0)
    _, finding = next(doctor.examine(1))
    assert (finding.level, "ZeroDivisionError" in finding.text) == ("problem", True)


@pytest.mark.tfcluster(ps=1, worker=1)
def test_a_host_that_refuses_shared_memory_gets_a_warning(tf_cluster):
    tf_cluster.run(lambda task: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6,) * 2), on="ps")
    finding = trial.check_segments(tf_cluster, 60)
    assert (finding.level, "ulimit -f" in finding.advice) == ("warning", True)


def test_a_port_that_cannot_be_confined_gets_a_warning(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    with socket.create_server(("127.0.0.1", 0)) as server:
        finding = network.check_loopback_binder({"ps:0": f"127.0.0.1:{server.getsockname()[1]}"})
    assert (finding.level, "ps:0 stayed open" in finding.text) == ("warning", True)
    monkeypatch.setattr(loopback, "copy_descriptor", refuse)
    finding = network.check_loopback_binder({})
    assert (finding.level, "Operation not permitted" in finding.text) == ("warning", True)


@pytest.mark.parametrize(
    ("variables", "level"),
    [
        ({}, "ok"),
        ({"https_proxy": "set"}, "warning"),
        ({"http_proxy": "set", "grpc_proxy": ""}, "ok"),
        ({"http_proxy": "set", "no_proxy": "localhost, 127.0.0.1"}, "ok"),
        ({"http_proxy": "set", "no_proxy": "localhost,127.0.0.1", "no_grpc_proxy": "a"}, "warning"),
    ],
)
def test_proxies_are_read_as_grpc_reads_them(environment, variables, level):
    environment(variables)
    assert network.check_proxy(cluster_works=True).level == level


@pytest.mark.parametrize("version", [1, 2])
def test_the_limits_of_every_cgroup_above_count(monkeypatch, tmp_path, version):
    own = "0::/a/b\n" if version == 2 else "3:pids:/a/b\n2:memory:/a/b\n1:name=systemd:/\n"
    files = {"a/b/pids.max": "max", "a/pids.max": 512, "a/pids.current": 112}
    files |= {"a/b/memory.max": 10**9, "a/b/memory.current": 0}
    if version == 1:
        files = {"pids/a/pids.max": 512, "pids/a/pids.current": 112}
        files |= {"memory/memory.limit_in_bytes": 10**9, "memory/memory.usage_in_bytes": 0}
    for name, value in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(value))
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "OWN", tmp_path / "own")
    threads, memory = limits.check_threads(100), limits.check_memory()
    assert (threads.level, "room for 4 tasks" in threads.text) == ("warning", True)
    assert (memory.level, memory.text[:6]) == ("warning", "1.0 GB")
    assert limits.check_threads(10).level == "ok"


def test_low_ulimits_are_named(monkeypatch):
    monkeypatch.setattr(limits.resource, "getrlimit", lambda _: (300, resource.RLIM_INFINITY))
    monkeypatch.setattr(limits.os, "getuid", lambda: 54321)
    monkeypatch.setattr(limits, "_MEMORY", 0)
    assert "ulimit -n" in limits.check_open_files().advice
    assert "ulimit -u" in limits.check_threads(100).advice
    assert "ulimit -v" in limits.check_memory().advice


@pytest.mark.parametrize(
    ("package", "text", "advice"),
    [
        ("numpy", r"tensorflow needs numpy\S*>=", r"pip install 'numpy\S*>="),
        ("tensorflow", r"tfcluster needs tensorflow\S*>=", r"pip install 'tensorflow\S*>="),
        ("tf_nightly", "overwrite each other", "pip uninstall tensorflow tf-nightly"),
    ],
)
def test_packages_that_do_not_fit_are_named(monkeypatch, tmp_path, package, text, advice):
    (tmp_path / f"{package}-1.0.dist-info").mkdir()
    (tmp_path / f"{package}-1.0.dist-info/METADATA").write_text(f"Name: {package}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    finding = versions.check_versions()
    assert (finding.level, bool(re.search(text, finding.text))) == ("warning", True), finding
    assert re.search(advice, finding.advice)


def test_a_gpu_that_tensorflow_does_not_see_is_a_problem(
    environment, gpu_host, monkeypatch, tmp_path
):
    blind = "class config: list_physical_devices = lambda kind: []"
    environment(gpu_host(gpu(1), **with_tensorflow(tmp_path, blind)))
    monkeypatch.syspath_prepend(tmp_path / "site")  # a function runs with its caller's path
    finding = gpus.check_gpus(60)
    assert finding.text == "TensorFlow sees no GPU of these:\nGPU 0: T4, 16.0 GB free"
    assert (finding.level, "tensorflow[and-cuda]" in finding.advice) == ("problem", True)


def test_a_driver_that_cannot_be_asked(environment, gpu_host, tmp_path):
    environment(gpu_host(FAKE_NVML_INIT="18"))
    finding = gpus.check_gpus(60)
    assert (finding.level, "Restart the host" in finding.advice) == ("problem", True)
    (tmp_path / "pynvml.py").write_text("raise ImportError")
    environment({"PYTHONPATH": str(tmp_path)})
    finding = gpus.check_gpus(60)
    assert (finding.level, "pip install nvidia-ml-py" in finding.advice) == ("warning", True)
