import ctypes.util
import math
from collections import Counter

import psutil
import pytest
from fake_nvml import gpu, uuid
from hypothesis import given, settings
from hypothesis import strategies as st

from tfcluster.agent.gpus import assignment
from tfcluster.agent.gpus.assignment import assign_gpus
from tfcluster.agent.gpus.nvml import Gpu, Inventory, read_inventory
from tfcluster.agent.gpus.visible import visible_gpus
from tfcluster.errors import LaunchError, SpecError

# In bus order the free memory is 4, 30, 10 and 20 GB. NVML lists them in another order.
FOUR = [gpu(0x83, 10), gpu(0x02, 4), gpu(0xC1, 20), gpu(0x41, 30)]
MIG = [gpu(1, trait="mig"), gpu(1, 5, slot=0), gpu(1, 20, slot=2), gpu(2, 10), gpu(3, 8)]


@pytest.fixture(scope="module")
def four(gpu_host):
    return read_inventory(gpu_host(*FOUR))


def workers(*counts):
    return {f"worker:{index}": count for index, count in enumerate(counts)}


def labels(environ, *counts):
    return [env["TFCLUSTER_GPUS"] for env in assign_gpus(workers(*counts), environ).values()]


def seen(inventory, setting, **environ):
    visible = visible_gpus(inventory, {"CUDA_VISIBLE_DEVICES": setting, **environ})
    return " ".join(each.label for each in visible.gpus)


def test_the_freest_gpus_are_given_out_once_each_in_bus_order(gpu_host):
    assert assign_gpus(workers(1, 2), gpu_host(*FOUR)) == {
        "worker:0": {
            "CUDA_VISIBLE_DEVICES": uuid(0x83),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "TFCLUSTER_GPUS": "2",
        },
        "worker:1": {
            "CUDA_VISIBLE_DEVICES": f"{uuid(0x41)},{uuid(0xC1)}",
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "TFCLUSTER_GPUS": "1,3",
        },
    }
    assert labels(gpu_host(*FOUR), 3) == ["1,2,3"]
    assert labels(gpu_host(gpu(9), gpu(5), gpu(7)), 1, 1) == ["0", "1"]
    assert labels(gpu_host(*FOUR, CUDA_VISIBLE_DEVICES="0,2"), 1, 1) == ["2", "0"]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("2,1", "1 2"),
        (" 3 , 0,", "0 3"),
        ("", ""),
        ("-1", ""),
        ("NoDevFiles", ""),
        ("0,2,-1,1", "0 2"),
        ("1,4,2", "1"),
        ("1,,2", "1"),
        (f"{uuid(0xC1)},{uuid(0x02)}", "0 3"),
        ("GPU-ab83,GPU-ab4", "1 2"),
        ("GPU-ab83,GPU-ab,GPU-ab41", "2"),
        ("GPU-ff,GPU-ab41", ""),
        ("0-3", "0"),
        ("1 2,+3", "1 3"),
        pytest.param("9" * 5000, "", id="endless"),
        ("0,GPU-ab41", "0"),
        ("GPU-ab41,0", "1"),
        ("GPU-ab41, GPU-ab83", "1"),
        ("GPU-ab41 ,GPU-ab83", ""),
        (f"{uuid(0x41)} ,GPU-AB-83-", "1 2"),
    ],
)
def test_the_launchers_own_setting_is_read_as_cuda_reads_it(four, setting, expected):
    assert seen(four, setting) == expected


@pytest.mark.parametrize("setting", ["1, 1", f"{uuid(0x41)},GPU-ab41"])
def test_a_gpu_that_is_named_twice_is_refused(four, setting):
    with pytest.raises(LaunchError, match="names a GPU twice"):
        seen(four, setting)


def test_numbers_are_refused_where_cuda_sorts_by_speed(gpu_host):
    mixed = read_inventory(gpu_host(gpu(1, model="T4"), gpu(2, model="H100")))
    for order in ({}, {"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}):
        with pytest.raises(LaunchError, match=r"different models.*CUDA_DEVICE_ORDER=PCI_BUS_ID"):
            seen(mixed, "0", **order)
    assert seen(mixed, "0", CUDA_DEVICE_ORDER="PCI_BUS_ID") == "0"
    assert seen(mixed, uuid(2)) == "1"
    assert seen(mixed, "1,0") == "0 1"


def test_fractions_share_with_growth_and_never_with_a_whole_task(gpu_host):
    found = assign_gpus(workers(0.5, 1, 0.5, 0.5), gpu_host(*FOUR)).values()
    assert [env["TFCLUSTER_GPUS"] for env in found] == ["3", "1", "3", "2"]
    assert [env.get("TF_FORCE_GPU_ALLOW_GROWTH") for env in found] == ["true", None, "true", "true"]


@pytest.mark.parametrize(
    ("counts", "used"),
    [
        ([0.1] * 10, 1),
        ([1 / 3] * 3, 1),
        ([0.34] * 3, 2),
        ([0.56, 0.34, 0.1], 1),
        ([0.4, 0.4, 0.3, 0.3, 0.3, 0.3], 2),
        ([0.6] * 4, 4),
        ([1e-9] * 5, 1),
    ],
)
def test_fractions_fill_as_few_gpus_as_hold_them(monkeypatch, four, counts, used):
    monkeypatch.setattr(assignment, "read_inventory", lambda environ: four)
    assert len(set(labels({}, *counts))) == used


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(st.sampled_from([0.1, 0.25, 0.3, 1 / 3, 0.5, 0.75, 0.9, 1, 2]), max_size=8))
def test_no_gpu_is_ever_overbooked(counts):
    cards = [Gpu(number, f"GPU-{number}", "T4", number % 5) for number in range(16)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assignment, "read_inventory", lambda environ: Inventory(cards, [], []))
        given_out = [each.split(",") for each in labels({}, *counts)]
    load = Counter()
    for count, own in zip(counts, given_out, strict=True):
        assert len(set(own)) == math.ceil(count)
        load.update(dict.fromkeys(own, min(count, 1)))
    assert all(total < 1.000001 for total in load.values())


def test_a_mig_instance_counts_as_one_gpu(gpu_host):
    assert labels(gpu_host(*MIG), 1, 2, 0.5) == ["0:2", "1,2", "0:0"]
    (env,) = assign_gpus(workers(1), gpu_host(*MIG, CUDA_VISIBLE_DEVICES=uuid(1, 0))).values()
    assert env["CUDA_VISIBLE_DEVICES"] == uuid(1, 0)
    with pytest.raises(LaunchError, match=r"worker:1 asks for 2 GPUs.*MIG instances go one"):
        labels(gpu_host(*MIG), 2, 2)
    inventory = read_inventory(gpu_host(*MIG))
    assert seen(inventory, uuid(1)) == "0:0 0:2"
    with pytest.raises(LaunchError, match=r"split by MIG.*nvidia-smi -L"):
        seen(inventory, "1")


def test_gpus_that_cannot_be_used_are_passed_over_and_named(gpu_host):
    traits = ["forbidden", "prohibited", "mig", "failing", "unified", "lost"]
    environ = gpu_host(*[gpu(bus, trait=trait) for bus, trait in enumerate(traits)])
    assert labels(environ, 1) == ["3"]
    with pytest.raises(LaunchError) as error:
        labels(environ, 1, 1)
    for reason in (
        "0 is unusable: its compute mode",
        "1 is unusable: it is in MIG",
        "read: GPU is",
    ):
        assert reason in str(error.value)
    with pytest.raises(LaunchError, match="not certain which GPUs"):
        labels({**environ, "CUDA_VISIBLE_DEVICES": "3"}, 1)


def test_a_gpu_for_one_process_is_shared_only_under_mps(gpu_host):
    alone = gpu(1, 8, trait="exclusive")
    assert labels(gpu_host(alone, gpu(2, 16)), 1, 0.5, 0.5) == ["0", "1", "1"]
    with pytest.raises(LaunchError, match=r"worker:0, worker:1 would share.*-c DEFAULT"):
        labels(gpu_host(alone), 0.5, 0.5)
    assert labels(gpu_host(alone, CUDA_MPS_PIPE_DIRECTORY="pipes"), 0.5, 0.5) == ["0", "0"]


def test_too_few_gpus_says_how_many_and_why(gpu_host):
    with pytest.raises(LaunchError) as error:
        labels(gpu_host(*FOUR, CUDA_VISIBLE_DEVICES="0,3,x,1"), 1, 1, 0.5)
    assert str(error.value).startswith(
        "Too few GPUs for worker:0, worker:1, worker:2: it takes 3, and this host offers only 2 "
        '(GPU 0, 3). CUDA_VISIBLE_DEVICES is "0,3,x,1", which CUDA reads only up to "x". Lower'
    )
    with pytest.raises(LaunchError, match=r"offers none.*`gpus: 0`"):
        labels(gpu_host(), 1)


@pytest.mark.parametrize("count", [1.5, 0, -1, math.nan, math.inf])
def test_a_count_that_is_neither_whole_nor_a_fraction_is_refused(count):
    with pytest.raises(SpecError, match=r"worker:0 asks for .* whole number"):
        labels({}, count)


@pytest.mark.parametrize(
    ("fault", "advice"),
    [("9", "Driver Not Loaded.*nvidia-smi"), ("18", "Restart the host"), ("crash", "NVML crashed")],
)
def test_a_broken_driver_is_an_error_with_advice(gpu_host, fault, advice):
    with pytest.raises(LaunchError, match=f"chosen for worker:0.*{advice}"):
        labels(gpu_host(FAKE_NVML_INIT=fault), 1)


def test_a_driver_that_hangs_meets_a_deadline(gpu_host):
    before = psutil.Process().children()
    with pytest.raises(LaunchError, match="did not answer in 1 s"):
        read_inventory(gpu_host(FAKE_NVML_INIT="hang"), timeout=1)
    assert set(psutil.Process().children()) <= set(before)


def test_a_host_without_a_driver_is_told_so():
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this host has a driver")
    with pytest.raises(LaunchError, match="no NVIDIA driver"):
        labels({}, 1)


def test_nvidia_ml_py_is_needed_only_when_a_gpu_is_asked_for(gpu_host, tmp_path):
    (tmp_path / "pynvml.py").write_text("raise ImportError")
    environ = gpu_host(gpu(1), PYTHONPATH=str(tmp_path))
    assert assign_gpus({}, environ) == {}
    with pytest.raises(LaunchError, match="pip install nvidia-ml-py"):
        labels(environ, 1)
