"""The software and hardware that a result was measured on."""

import contextlib
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

import tfcluster
from tfcluster.agent.environment.variables import usable_cores


def versions() -> dict[str, str]:
    found = {"tfcluster": tfcluster.__version__, "python": platform.python_version()}
    for package in ("tensorflow", "tensorflow-cpu", "tf-nightly", "numpy"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def hardware() -> dict[str, Any]:
    cards = sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))
    return {
        "cpu": _field(Path("/proc/cpuinfo"), "model name") or platform.machine(),
        "cores": usable_cores(),
        "memory": psutil.virtual_memory().total,
        "gpus": [_field(card, "Model") for card in cards],
        "system": platform.platform(),
        "load": round(os.getloadavg()[0], 2),
    }


def _field(file: Path, name: str) -> str:
    with contextlib.suppress(OSError):
        if match := re.search(rf"(?m)^{name}\s*:\s*(.+)$", file.read_text()):
            return match[1]
    return ""
