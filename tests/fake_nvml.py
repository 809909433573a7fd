"""A driver library with made-up GPUs, under the real nvidia-ml-py."""

import os
from pathlib import Path

from compiling import compile_library


def uuid(bus, slot=None):
    kind, part = ("GPU", 0) if slot is None else ("MIG", slot + 1)
    return f"{kind}-ab{bus:02x}{part:04x}-d72c-4106-c12f-20bd9faed9f6"


def gpu(bus, gigabytes=16, trait="plain", model="T4", slot=None):
    """One entry of FAKE_GPUS. With `slot`, it is a MIG instance of the card on that bus."""
    trait = trait if slot is None else "instance"
    return f"{uuid(bus, slot)} {model} {trait} {bus} {slot or 0} {gigabytes * 10**9}"


def build(folder):
    """Returns a function from GPUs, in NVML's order, to the variables of a host that has them."""
    compile_library(Path(__file__).with_suffix(".c").read_text(), folder / "libnvidia-ml.so.1")

    def host(*gpus, **variables):
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
        return {"LD_LIBRARY_PATH": path, "FAKE_GPUS": " ".join(gpus), **variables}

    return host
