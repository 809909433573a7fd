"""`gpus` on NVIDIA's own driver, for `make gpu`.

These measure a GPU's free memory, so they run one at a time, and apart from the other tests.
"""

import json
import os
import signal
import subprocess
import sys

import pytest
from programs import ROOT
from waiting import TIMEOUT, until

from tfcluster.agent.gpus.nvml import read_inventory
from tfcluster.agent.gpus.visible import visible_gpus
from tfcluster.errors import LaunchError

GIGABYTE = 10**9
TESTS = str(ROOT / "tests")


@pytest.fixture(scope="module")
def inventory():
    return read_inventory(os.environ)


@pytest.fixture
def card(inventory, monkeypatch):
    """The only GPU that the test's runs can choose."""
    card = visible_gpus(inventory, os.environ).gpus[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", card.uuid)
    monkeypatch.setenv("PYTHONPATH", TESTS, prepend=os.pathsep)
    return card


def free_on(card):
    cards, instances, _ = read_inventory(os.environ)
    return next(gpu.free for gpu in cards + instances if gpu.uuid == card.uuid)


@pytest.mark.parametrize(
    "setting",
    [
        *("", "-1", "NoDevFiles", "all", "0", "99", "0,", ",0", " 0 ", "00", "0,0", "0,99"),
        *("99,0", "0,-1", "-1,0", "0,x", "0,,0", "+0", "-0", "0x", "0 1", "0.5", "0;1", "'0'"),
        *("{uuid}", "{start}", "{uuid},{uuid}", "0,{uuid}", "{uuid},0", "{uuid},x", " {uuid}"),
        *("{uuid} ", "{upper}", "{lower}", "{bare}", "{uuid}0", "GPU-", "GPU-x", "GPU-x,{uuid}"),
        *("0-3", "0, 0", "0x,0", "+ 0", "[0]", "{uuid}, {uuid}", "{uuid} ,{uuid}", "{start} "),
        *("{start}-", "{start}x", "{uuid},{start}", "GPU--{bare}", "GPU- {bare}", "MIG-{bare}"),
    ],
)
def test_a_setting_is_read_as_cuda_reads_it_or_is_refused(inventory, card, setting):
    uuid = card.uuid
    setting = setting.format(
        uuid=uuid, start=uuid[:9], upper=uuid.upper(), lower=uuid.lower(), bare=uuid[4:]
    )
    environ = {**os.environ, "CUDA_VISIBLE_DEVICES": setting}
    asking = [sys.executable, "-c", "import real_cuda; print(*real_cuda.visible())"]
    theirs = subprocess.check_output(asking, env=environ, text=True, timeout=TIMEOUT).split()
    try:
        ours = [gpu.uuid[4:] for gpu in visible_gpus(inventory, environ).gpus]
    except LaunchError:
        ours = []
    assert sorted(ours) == sorted(theirs)


def test_fractions_use_one_gpu_at_once_and_the_ps_sees_none(run_spec, script, card, tmp_path):
    sharing = script("""
        import real_cuda
        print(json.dumps([real_cuda.visible(), real_cuda.fill(10**9, int(me[-1]) + 7)]))
        while not os.path.exists("done"):
            time.sleep(0.01)
    """)
    blind = script("import real_cuda; print(real_cuda.visible())", "blind.py")
    before = free_on(card)
    run = run_spec(
        {
            "worker": {"command": sharing, "replicas": 2, "gpus": 0.5},
            "ps": {"command": blind},
            "evaluator": {"command": blind, "gpus": 0},
        }
    )
    run.expect(r"\| \[", 4)
    assert free_on(card) < before - 2 * GIGABYTE
    (tmp_path / "done").touch()
    run.finish()
    assert json.loads(*run.lines_of("worker:0")) == [[card.uuid[4:]], 7]
    assert json.loads(*run.lines_of("worker:1")) == [[card.uuid[4:]], 8]
    assert run.lines_of("ps:0") == run.lines_of("evaluator:0") == ["[]"]


def test_a_restart_gets_the_memory_that_the_crashed_task_held(run_spec, script, card):
    command = script(f"""
        import real_cuda
        print(real_cuda.fill({free_on(card) * 2 // 3}, 5))
        if os.environ["TFCLUSTER_ATTEMPT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    run = run_spec({"worker": {"command": command, "gpus": 1, "restarts": 1}}).finish()
    assert run.lines_of("worker:0") == ["5", "5"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_memory_is_free_again_however_the_launcher_ends(run_spec, script, card, number):
    before = free_on(card)
    command = script(f"""
        import real_cuda
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print("holds", real_cuda.fill({before // 2}, 1))
        time.sleep(600)
    """)
    run = run_spec({"worker": {"command": command, "gpus": 1}}, timeouts={"stop": 1})
    run.expect("holds 1")
    assert free_on(card) < before // 2
    run.process.send_signal(number)
    if number == signal.SIGKILL:
        until(lambda: not run.processes() and free_on(card) > before - GIGABYTE // 10)
    else:
        run.finish(130)
        assert free_on(card) > before - GIGABYTE // 10


def test_forked_tasks_can_start_a_driver_that_was_only_loaded(run_spec, script, card, tmp_path):
    (tmp_path / "tensorflow.py").write_text("import ctypes; ctypes.CDLL('libcuda.so.1')")
    command = script("""
        import real_cuda
        print("tensorflow" in sys.modules, real_cuda.visible() and real_cuda.fill(1000, 3))
    """)
    job = {"command": command, "preload": True}
    path = os.pathsep.join([".", os.environ["PYTHONPATH"]])
    run = run_spec({"worker": {**job, "replicas": 2}, "ps": job}, env={"PYTHONPATH": path})
    run.finish()
    assert run.lines_of("worker:0") == run.lines_of("worker:1") == ["True 3"]
    assert run.lines_of("ps:0") == ["True []"]
